"""A tiny random Whisper, whose window is one second: 50 positions, which don't fill their last page."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast, WhisperConfig, WhisperForConditionalGeneration

POSITIONS, SOURCE_TOKENS, TEXT_TOKENS = 50, 64, 40
_NAMES = "endoftext startoftranscript en de es translate transcribe startoflm startofprev nospeech notimestamps"
CUES = {name: 256 + index for index, name in enumerate(_NAMES.split())}
FIRST_TIMESTAMP = 256 + len(CUES)
VOCAB_SIZE = FIRST_TIMESTAMP + POSITIONS + 1


def tiny_whisper(folder, *, multilingual=True, **sizes):
    """Saves it, and returns transformers' model."""
    end, start = CUES["endoftext"], CUES["startoftranscript"]
    ids = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    usual = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 70, "decoder_ffn_dim": 52}
    usual |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3, "begin_suppress_tokens": None}
    lengths = {"vocab_size": VOCAB_SIZE, "max_source_positions": POSITIONS, "max_target_positions": TEXT_TOKENS}
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**ids | usual | lengths | sizes)).eval()
    for name, parameter in model.named_parameters():  # Biases start as zeros, and norms as ones.
        parameter.data.normal_(float("norm.weight" in name), 0.2)
    languages = {
        "lang_to_id": {f"<|{code}|>": CUES[code] for code in ("en", "de", "es")},
        "task_to_id": {task: CUES[task] for task in ("transcribe", "translate")},
    }
    model.generation_config = GenerationConfig(
        **ids,
        **languages if multilingual else {},
        is_multilingual=multilingual,
        max_length=TEXT_TOKENS,
        no_timestamps_token_id=CUES["notimestamps"],
        max_initial_timestamp_index=5,
        suppress_tokens=[1, 2, *range(start, CUES["notimestamps"])],
        begin_suppress_tokens=[220, end],
    )
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return model


def _tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in CUES])
    tokenizer.add_tokens([f"<|{index / 50:.2f}|>" for index in range(POSITIONS + 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
