"""Tiny random models, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from greenroom.kernels.step import NOT_FINITE
from greenroom.messages.pooling import Passage
from greenroom.models.same_bits import gives_same_bits
from tests.models.pooling.rig import Rig, vectors
from tests.pooling import TEXTS, edit_json, tiny_pooler, tiny_qwen3_embedding, write_modules

TOLERANCE = 2e-5
GROUPED = {"num_key_value_heads": 1, "head_dim": 18}
MAMBA = {"mamba_d_state": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_key_value_heads": 1}
PAIRS = list(zip(TEXTS[:3], TEXTS[2:5], strict=True))


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, np.asarray(expected), atol=TOLERANCE, rtol=0)


@torch.inference_mode()
def outputs(model, folder, inputs):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer([given], return_tensors="pt")) for given in inputs]


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


@pytest.mark.parametrize(
    "architecture",
    ["BertModel", "BertForMaskedLM", "RobertaModel", "RobertaForMaskedLM", "XLMRobertaForMaskedLM", "CamembertModel"],
)
def test_an_encoder_with_no_other_files_gives_the_mean(tmp_path, architecture):
    model = tiny_pooler(tmp_path, architecture)
    expected = [output.last_hidden_state[0].mean(0) for output in outputs(model.base_model, tmp_path, TEXTS)]
    assert_close(vectors(tmp_path, TEXTS), torch.stack(expected))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("LlamaModel", {}), ("GPT2Model", {}), ("Gemma3TextModel", GROUPED), ("JambaModel", MAMBA)],
)
def test_a_decoder_with_no_head_gives_its_last_token(tmp_path, architecture, options):
    model = tiny_pooler(tmp_path, architecture, **options)
    expected = [output.last_hidden_state[0, -1] for output in outputs(model, tmp_path, TEXTS[:3])]
    assert_close(vectors(tmp_path, TEXTS[:3]), torch.stack(expected))


@pytest.mark.parametrize(
    ("stem", "options", "activation"),
    [
        ("Bert", {"num_labels": 3}, lambda x: x.softmax(-1)),
        ("Bert", {"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("Roberta", {"num_labels": 2, "type_vocab_size": 1, "problem_type": "regression"}, lambda x: x),
        ("XLMRoberta", {"num_labels": 1, "type_vocab_size": 1}, torch.sigmoid),
        ("Camembert", {"num_labels": 1, "type_vocab_size": 1}, torch.sigmoid),
        ("Qwen3", {"num_labels": 3, **GROUPED}, lambda x: x.softmax(-1)),
        ("GPT2", {"num_labels": 1, "pad_token_id": 2}, torch.sigmoid),  # Every text ends in this one.
    ],
)
def test_a_classifier_takes_texts_and_pairs(tmp_path, stem, options, activation):
    model = tiny_pooler(tmp_path, f"{stem}ForSequenceClassification", **options)
    logits = torch.cat([output.logits for output in outputs(model, tmp_path, [*TEXTS, *PAIRS])])
    passages = [*map(Passage, TEXTS), *(Passage(*pair) for pair in PAIRS)]
    with Rig(tmp_path) as rig:
        assert_close(rig.vectors(passages), activation(logits))
        assert_close(rig.vectors([Passage(TEXTS[0], activates=False)]), logits[:1])


def test_a_cross_encoder_keeps_the_activation_and_the_length_that_it_was_saved_with(tmp_path):
    from sentence_transformers import CrossEncoder

    tiny_pooler(tmp_path / "bare", "BertForSequenceClassification", num_labels=1)
    reference = CrossEncoder(str(tmp_path / "bare"), max_length=40, activation_fn=torch.nn.Identity(), device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = [(TEXTS[0], text) for text in TEXTS]
    assert_close(vectors(tmp_path / "saved", [Passage(*pair) for pair in pairs], -1)[:, 0], reference.predict(pairs))


def test_norms_may_have_their_old_names(tmp_path):
    tiny_pooler(tmp_path, "BertForMaskedLM")
    expected, file = vectors(tmp_path, TEXTS), tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(file).items()
    }
    assert "bert.embeddings.LayerNorm.gamma" in old
    save_file(old, file)
    assert (vectors(tmp_path, TEXTS) == expected).all()


@pytest.mark.parametrize("architecture", ["BertModel", "LlamaModel"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_at_once_after_a_prompt(tmp_path, architecture, include_prompt):
    tiny_pooler(tmp_path, architecture)
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    pooling = {f"pooling_mode_{flag}": True for flag in flags} | {"include_prompt": include_prompt}
    write_modules(tmp_path, pooling | {"word_embedding_dimension": 36}, "Normalize")
    prompts = {"query": "Ask: ", "title": "A long title: "}
    edit_json(tmp_path / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query")
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=64, do_lower_case=True)
    reference = sentence_transformer(tmp_path)
    with Rig(tmp_path) as rig:
        assert_close(rig.vectors(TEXTS, -1), reference.encode(TEXTS))
        titled = rig.vectors([Passage(text, prompt_name="title") for text in TEXTS], -1)
        assert_close(titled, reference.encode(TEXTS, prompt_name="title"))


@pytest.mark.parametrize("modes", ["cls", "lasttoken", ["mean", "cls"]])
def test_dense_layers_as_the_newest_sentence_transformers_saves_them(tmp_path, modes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    tiny_pooler(tmp_path / "bare", "BertModel")
    pooling = Pooling(36, modes)
    layers = Dense(pooling.get_embedding_dimension(), 21), Dense(21, 11, False, torch.nn.Identity())
    modules = [Transformer(str(tmp_path / "bare"), max_seq_length=50), pooling, *layers, Normalize()]
    reference = SentenceTransformer(modules=modules, device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    assert_close(vectors(tmp_path / "saved", TEXTS, -1), reference.encode(TEXTS))


def test_qwen3_embeddings_layout_and_its_chunks(tmp_path):
    tiny_qwen3_embedding(tmp_path)
    assert "norm.weight" in load_file(tmp_path / "model.safetensors")
    queries = [Passage(text, prompt_name="query") for text in TEXTS]
    with Rig(tmp_path) as rig:
        assert_close(rig.vectors(queries), sentence_transformer(tmp_path).encode_query(TEXTS))
        whole, other = rig.chunks(queries[-2:])
        [expected] = rig.run([whole])
        rig.fill_kv_with_nan()
        assert rig.run([whole._replace(tokens=whole.tokens[:19], sampling=None), other])[0] is None
        assert rig.run([other, whole._replace(tokens=whole.tokens[19:], start=19)])[1] == expected


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_is_cut_as_transformers_cuts_it(tmp_path, side):
    tiny_pooler(tmp_path, "BertForSequenceClassification")
    edit_json(tmp_path / "tokenizer_config.json", truncation_side=side)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    with Rig(tmp_path) as rig:
        for pair in [("12345678"[:a], "ABCDEFGH"[:b]) for a in range(1, 9) for b in range(9)]:
            for most in (11, 12):
                job, expected = rig.job(Passage(*pair), most), tokenizer([pair], truncation=True, max_length=most)
                assert [list(job.prompt_ids)] == expected["input_ids"]
                assert job.spans[0].shape[1] == sum(expected["token_type_ids"][0])


@pytest.mark.parametrize("architecture", ["BertModel", "RobertaForSequenceClassification", "LlamaModel"])
def test_a_vector_has_the_same_bits_in_any_batch_on_any_threads(tmp_path, architecture):
    tiny_pooler(tmp_path, architecture)
    with Rig(tmp_path) as rig:
        alone = np.concatenate([rig.vectors([text]) for text in TEXTS])
        assert rig.vectors(TEXTS, threads=3).tobytes() == alone.tobytes()
        assert rig.vectors(TEXTS[::-1], threads=2)[::-1].tobytes() == alone.tobytes()
        assert gives_same_bits(rig.runner(max_model_len=100, max_step_tokens=100), 8)  # As a GPU is tried at its start.


@pytest.mark.parametrize("architecture", ["BertModel", "BertForSequenceClassification"])
def test_what_is_not_finite_fails_alone(tmp_path, architecture):
    model = tiny_pooler(tmp_path, architecture)
    model.get_input_embeddings().weight.data[7] = torch.inf
    model.save_pretrained(tmp_path)
    with Rig(tmp_path) as rig:
        before, spoiled, after = rig.run(rig.chunks([(3, 4), (5, 7, 6), (3, 4)]))
        assert (spoiled.token, [before], [after]) == (NOT_FINITE, *[rig.run(rig.chunks([(3, 4)]))] * 2)
        assert before.vector


@pytest.mark.parametrize("kind", ["dense", "classifier", "decoder"])
def test_triton_agrees_with_the_cpu(tmp_path, kind):
    architecture = {"dense": "RobertaModel", "classifier": "BertForSequenceClassification", "decoder": "LlamaModel"}
    tiny_pooler(tmp_path, architecture[kind], num_hidden_layers=1)
    if kind == "dense":
        write_modules(tmp_path, {}, "Dense")
        (tmp_path / "2_Dense").mkdir()
        edit_json(tmp_path / "2_Dense/config.json", out_features=5, bias=False)
        save_file({"linear.weight": torch.randn(5, 36) / 6}, tmp_path / "2_Dense/model.safetensors")
    passages = [Passage("Hi"), Passage("A question", "And its answer")]
    assert_close(vectors(tmp_path, passages, device="cuda"), vectors(tmp_path, passages))
