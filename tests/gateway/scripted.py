"""A tiny model that reasons, calls tools and says just what a test has it say."""

import json

from tests.checkpoints import TINY_CONFIG, tiny_checkpoint

KEYS = ("sk-first", "sk-second")
CALL_OPENING, CALL_CLOSING = '<tool_call>\n{"name": "add", "arguments": {"a": ', "17}}\n</tool_call>"
PHRASES = ["Hmm,", " well.", "</think>", "Forty", "-two", CALL_OPENING, CALL_CLOSING]
_FIRST_ID = TINY_CONFIG["vocab_size"] - len(PHRASES)
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}"
    "{{ message.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>' }}"
    "{% if enable_thinking is false %}{{ '\\n\\n</think>' }}{% endif %}{% endif %}"
)


def scripted_checkpoint(folder):
    """Each of the phrases is one token."""
    from tokenizers import Tokenizer

    tiny_checkpoint(folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] = {token: index for token, index in spec["model"]["vocab"].items() if index < _FIRST_ID}
    del spec["model"]["merges"][-len(PHRASES) :]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens(PHRASES)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": _TEMPLATE}))
    return folder


def saying(*phrases):
    """Request fields that force these phrases, none of which may be in the prompt, and then the end of the turn."""
    tokens = [_FIRST_ID + PHRASES.index(phrase) for phrase in phrases]
    # The bias puts them in order, and the penalty takes each away once it has been said.
    bias = {str(token): 100 - 10 * place for place, token in enumerate(tokens)}
    stop = _FIRST_ID - 1  # The model's own end of turn is in every prompt, so the penalty has taken it away.
    bias[str(stop)] = 100 - 10 * len(tokens)
    return {"logit_bias": bias, "repetition_penalty": 1e6, "temperature": 0, "stop_token_ids": [stop]}
