"""What PEFT's options mean, and what is refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.models.adapters.files import CONFIG_FILE, WEIGHTS_FILE
from greenroom.models.errors import AdapterError
from greenroom.models.runner import NO_ADAPTER, Chunk
from tests.models.adapters.serving import check, errors_of, runner_with
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.families.cases import Case, families
from tests.models.families.scoring import random_tokens, score
from tests.models.tables import Tables

TOKENS = random_tokens(30)
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
TIED = families()["llama"].CASES[1]
MIXTRAL, QWEN3_MOE, GPT_OSS = (families()[name].CASES[0] for name in ("mixtral", "qwen3_moe", "gpt_oss"))
GEMMA3 = families()["gemma3"].CASES[1]


@pytest.fixture(scope="module")
def plain(save, tmp_path_factory):
    return Written(save(TIED).model, tmp_path_factory.mktemp("plain"), r=4, target_modules=["q_proj", "lm_head"])


def assert_matches(saved, written):
    check(written.folder, saved.folder)
    with Arena(saved.folder, "float32") as arena:
        assert errors_of(arena, written, TOKENS).max() < 1e-3


def edit_config(folder, **options):
    (folder / CONFIG_FILE).write_text(json.dumps(json.loads((folder / CONFIG_FILE).read_text()) | options))


def edit_tensors(folder, edit):
    edit(tensors := {name: x.clone() for name, x in load_file(folder / WEIGHTS_FILE).items()})
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / WEIGHTS_FILE)


OPTIONS = {
    "rank 1": {"r": 1, "lora_alpha": 2},
    "a rank above the width": {"r": 131, "lora_alpha": 99, "target_modules": "all-linear"},
    "the middle of a stack": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    "rslora": {"r": 19, "use_rslora": True},
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {r"layers\.0\..*v_proj": 17, "v_proj": 2, "proj": 50},
        "alpha_pattern": {"^model.layers.1.mlp.up_proj": 30, "[qv]_proj": 1.5},
    },
    "a tied head": {"target_modules": ["lm_head"]},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_mean_what_they_do_in_peft(save, tmp_path, options):
    assert_matches(save(TIED), Written(save(TIED).model, tmp_path, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_factors_may_be_stored_in_16_bits(save, plain, tmp_path, dtype):
    written = deepcopy(plain)
    written.folder = shutil.copytree(plain.folder, tmp_path / "narrow")
    edit_tensors(written.folder, lambda tensors: tensors.update({name: x.to(dtype) for name, x in tensors.items()}))
    assert_matches(save(TIED), written)


def test_a_vision_tower_is_accepted_only_if_it_is_unchanged(save, tmp_path):
    assert_matches(save(GEMMA3), Written(save(GEMMA3).model, tmp_path, target_modules=["q_proj"]))
    edit_tensors(tmp_path, lambda tensors: [x.fill_(1) for name, x in tensors.items() if "vision" in name])
    with pytest.raises(AdapterError, match=r"vision_tower.*only the language model"):
        check(tmp_path, save(GEMMA3).folder)


@pytest.mark.parametrize(
    ("case", "block", "names"),
    [(MIXTRAL, "block_sparse_moe", ("w1", "w3", "w2")), (QWEN3_MOE, "mlp", ("gate_proj", "up_proj", "down_proj"))],
    ids=["mixtral", "qwen3_moe"],
)
def test_experts_may_be_modules_as_before_transformers_fused_them(save, tmp_path, case, block, names):
    """peft can't write these any more, but it loads them."""
    import peft

    saved, tensors = save(case), {}
    written = Written(saved.model, tmp_path, r=3, target_modules=["q_proj"])
    for layer, module in enumerate(saved.model.model.layers):
        count, width, inner = module.mlp.experts.down_proj.shape
        for expert in range(count):
            for name, (outputs, inputs) in zip(names, [(inner, width), (inner, width), (width, inner)], strict=True):
                prefix = f"base_model.model.model.layers.{layer}.{block}.experts.{expert}.{name}"
                tensors[f"{prefix}.lora_A.weight"] = torch.randn(3, inputs) / inputs**0.5
                tensors[f"{prefix}.lora_B.weight"] = torch.randn(outputs, 3) / 9
    save_file(tensors, tmp_path / WEIGHTS_FILE)
    edit_config(tmp_path, target_modules=names)
    written.model = peft.PeftModel.from_pretrained(deepcopy(saved.model), tmp_path)
    assert_matches(saved, written)


@pytest.mark.parametrize("case", [GPT_OSS, families()["llama4"].CASES[0]], ids=["gpt_oss", "llama4"])
def test_square_experts_are_taken_the_same_way_round_as_the_oblong_ones(save, tmp_path, case):
    saved = save(Case("square", case.architecture, case.options | {"intermediate_size": case.options["hidden_size"]}))
    options = {"target_modules": [], "rank_pattern": {"experts.down_proj": 3}}
    both = ["experts.gate_up_proj", "experts.down_proj"]
    assert_matches(saved, Written(saved.model, tmp_path, target_parameters=both, **options))
    with pytest.raises(AdapterError, match="which way round"):
        check(Written(saved.model, tmp_path, target_parameters=both[1:], **options).folder, saved.folder)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_each_sequence_of_a_mixed_step_has_the_bits_that_it_has_alone(save, plain, tmp_path, quantization):
    other = Written(save(TIED).model, tmp_path, r=20, target_modules="all-linear")
    with Arena(save(TIED).folder, "bfloat16", quantization=quantization) as arena:

        def run(runner, *slots):
            pages = iter(range(arena.pages))
            tables = [Tables(arena.info.cache_groups, pages).for_chunk(0, len(TOKENS)) for _ in slots]
            pairs = zip(tables, slots, strict=True)
            return runner.run([Chunk(TOKENS, 0, table, None, targets=TOKENS[1:], adapter=x) for table, x in pairs])

        (base,) = run(arena.runner(threads=1), NO_ADAPTER)
        first, second = (run(runner_with(arena, x.folder), 0)[0] for x in (plain, other))
        mixed = run(runner_with(arena, other.folder, plain.folder, threads=2), 1, NO_ADAPTER, 0, 1)
    assert mixed == [first, base, second, first]
    assert len({first, base, second}) == 3


def test_a_slot_takes_what_another_thread_read_and_can_be_emptied(save, plain):
    with Arena(save(TIED).folder, "float32") as arena, ThreadPoolExecutor(1) as pool:
        runner = arena.runner(threads=1, adapter_slots=3)
        packed = pool.submit(runner.adapters.read, plain.folder).result()
        runner.adapters.place(2, packed)
        ids, logprobs = score(arena, runner, TOKENS, adapter=2)
        torch.testing.assert_close(logprobs, plain.logprobs(TOKENS).gather(1, ids), rtol=0, atol=1e-3)
        runner.adapters.place(2, None)
        with pytest.raises(ValueError, match="slot 2 holds no adapter"):
            score(arena, runner, TOKENS, adapter=2)


UNSUPPORTED = {
    "DoRA": {"use_dora": True},
    "aLoRA": {"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"},
    "sets lora_bias, but a trained bias": {"lora_bias": True},
    "sets modules_to_save": {"modules_to_save": ["norm"]},
    "embeddings of tokens": {"trainable_token_indices": [3]},
    "LoRA on an embedding": {"target_modules": ["embed_tokens"]},
    "changed base model": {"init_lora_weights": "pissa"},
    "repeating layers": {"layer_replication": [(0, 2), (1, 2)]},
}


@pytest.mark.parametrize(("reason", "options"), UNSUPPORTED.items(), ids=UNSUPPORTED)
def test_variants_that_peft_writes_are_refused_by_name(save, tmp_path, reason, options):
    Written(save(TIED).model, tmp_path, **options)
    with pytest.raises(AdapterError, match=reason):
        check(tmp_path, save(TIED).folder)


def configured(**options):
    return lambda folder: edit_config(folder, **options)


def changed(name, change):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))


def renamed(old, new, *, keep=False):
    def edit(tensors):
        for name in [name for name in tensors if old in name]:
            tensors[name.replace(old, new)] = tensors[name].clone() if keep else tensors.pop(name)

    return lambda folder: edit_tensors(folder, edit)


HEAD = "base_model.model.lm_head.base_layer.weight"
FAULTS = {
    "can't read the adapter's adapter_config.json": lambda folder: (folder / CONFIG_FILE).unlink(),
    "adapter_config.json is not valid": lambda folder: (folder / CONFIG_FILE).write_text("{"),
    "can't read adapter_model.safetensors": lambda folder: (folder / WEIGHTS_FILE).unlink(),
    "is a pickle": lambda folder: (folder / WEIGHTS_FILE).rename(folder / "adapter_model.bin"),
    "is cut off": lambda folder: (folder / WEIGHTS_FILE).write_bytes((folder / WEIGHTS_FILE).read_bytes()[:-1]),
    "peft_type is IA3": configured(peft_type="IA3"),
    "use_next_years_lora, but this variant": configured(use_next_years_lora=True),
    r"not valid.*\$\.r": configured(r=0),
    r"not valid.*lora_alpha": configured(lora_alpha=1e300),
    "not a regular expression": configured(rank_pattern={"(": 4}),
    r"\[4, 78\], but this model and the rank .* imply \[8, 78\]": configured(r=8),
    r"lora_B has the shape \[107, 4\]": changed(f"{QUERIES}.lora_B.weight", lambda x: x[1:]),
    "q_proj hold a NaN": changed(f"{QUERIES}.lora_A.weight", lambda x: x.index_fill(1, torch.tensor(7), torch.nan)),
    "or an infinity": changed(f"{QUERIES}.lora_B.weight", lambda x: x / 0),
    "stored as I8": changed(f"{QUERIES}.lora_A.weight", lambda x: x.to(torch.int8)),
    "are not matrices": changed(f"{QUERIES}.lora_A.weight", lambda x: x[..., None]),
    "no part of plain LoRA": changed(f"{QUERIES}.lora_magnitude_vector", lambda _: torch.ones(108)),
    "and a trained bias": changed(f"{QUERIES}.base_layer.bias", lambda _: torch.ones(108)),
    "and a fully trained module": changed(HEAD, lambda x: x.index_fill(0, torch.tensor(500), 0)),
    "added vocabulary": changed(HEAD, lambda x: torch.cat([x, x[:2]])),
    "layers.2.self_attn.q_proj, and this model has no such": renamed("layers.1", "layers.2"),
    "needs both": renamed("layers.1.self_attn.q_proj.lora_A", "layers.1.self_attn.k_proj.lora_A"),
    "q_proj twice": renamed("model.layers.1", "model.language_model.layers.1", keep=True),
    "changes none": lambda folder: edit_tensors(folder, dict.clear),
}


@pytest.mark.parametrize(("reason", "spoil"), FAULTS.items(), ids=FAULTS)
def test_a_faulty_adapter_is_refused_with_the_reason(save, plain, tmp_path, reason, spoil):
    spoil(folder := shutil.copytree(plain.folder, tmp_path / "spoiled"))
    with pytest.raises(AdapterError, match=reason):
        check(folder, save(TIED).folder)


def test_the_real_model_matches_peft(real_model, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    written = Written(model, tmp_path, r=16, lora_alpha=32, target_modules="all-linear", gain=0.05)
    check(tmp_path, real_model)
    with Arena(real_model, "float32", pages=2) as arena:
        assert errors_of(arena, written, TOKENS[:16]).max() < 1e-3
