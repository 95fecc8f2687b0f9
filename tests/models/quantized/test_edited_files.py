"""Checkpoints that the formats' libraries wrote, then broken or rearranged."""

import json
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.kernels.reference.codes import dequantize
from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from greenroom.models.manifest import Manifest
from greenroom.models.parts import Part
from greenroom.models.quantized import sources
from greenroom.models.quantized.catalog import Catalog
from greenroom.models.quantized.registry import KEY, find_format
from greenroom.models.shards import Shards
from tests.models.arena import Arena, digest_of
from tests.models.families.cases import families
from tests.models.families.scoring import random_tokens, score

FIXTURES = Path(__file__).with_name("fixtures")
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"
ACT_ORDER = "gptq-4-asymmetric-act-order"
TOKENS = random_tokens(20)


class Copy:
    def __init__(self, name, folder):
        self.folder = folder
        self.config = json.loads((FIXTURES / name / "config.json").read_text())
        shape, generator = (self.config["vocab_size"], self.config["hidden_size"]), torch.Generator().manual_seed(0)
        tables = {f"{x}.weight": torch.randn(shape, generator=generator) / 8 for x in ("model.embed_tokens", "lm_head")}
        self.tensors = load_file(FIXTURES / name / "model.safetensors") | tables

    def saved(self, file="model.safetensors"):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: x.contiguous().clone() for name, x in self.tensors.items()}, self.folder / file)
        return self.folder

    def opened(self):
        return Checkpoint(self.saved(), "float32")

    def logprobs(self):
        with Arena(self.saved(), "float32") as arena:
            return score(arena, arena.runner(threads=1, max_model_len=len(TOKENS)), TOKENS)[1]

    def expand(self, module, *shape):
        catalog = Catalog(find_format(self.config[KEY]), Shards(self.saved()))
        matrix = catalog.find(Part(f"{module}.weight", shape))
        weight = dequantize(matrix.read()(torch.arange(shape[0])), matrix.coding, matrix.read_order())
        self.tensors = {name: x for name, x in self.tensors.items() if name not in matrix.tensors}
        self.tensors[f"{module}.weight"] = weight


@pytest.mark.parametrize(
    ("name", "tensor", "change", "reason"),
    [
        ("gptq-4", "scales", None, "lacks the tensor .*down_proj.scales"),
        ("gptq-4", "qzeros", None, "lacks the tensor .*down_proj.qzeros"),
        ("gptq-4", "qweight", None, "lacks the tensor .*down_proj.weight"),
        ("gptq-4", "qweight", lambda x: x[:-1], "qweight has 11 words for 96 inputs, which fits no declared width"),
        ("gptq-4", "qweight", lambda x: x.repeat(2, 1), "qweight has 24 words"),
        ("gptq-4", "qweight", lambda x: x[:, :-8], r"qweight has the shape \[12, 56\], but .* implies \[12, 64\]"),
        ("gptq-4", "qweight", lambda x: x.short(), "qweight is stored as I16; the supported types are I32"),
        ("gptq-4", "qweight", lambda x: x[0, 0], "qweight has 0 words"),
        ("gptq-4", "scales", lambda x: x[:2], "scales has 2 groups for 96 inputs, which fits no declared size"),
        ("gptq-4", "scales", lambda x: x[:0], "scales has 0 groups"),
        ("gptq-4", "scales", lambda x: x / 0, "scales makes a scale that is infinite or not a number"),
        ("gptq-4", "qzeros", lambda x: x[:2], "qzeros has the shape"),
        (ACT_ORDER, "g_idx", lambda x: x.clamp(max=1), "g_idx doesn't put the inputs in groups of 32"),
        (ACT_ORDER, "g_idx", lambda x: x + 1000, "g_idx doesn't put the inputs in groups of 32"),
        (ACT_ORDER, "g_idx", lambda x: x[1:], "g_idx has the shape"),
        (ACT_ORDER, "g_idx", None, "lacks the tensor .*down_proj.g_idx"),
        ("awq", "qweight", lambda x: x.T, "qweight has the shape"),
        ("ct-w4a16-act-order", "weight_scale", lambda x: x[1:], "weight_scale has the shape .* doesn't fit 64 outputs"),
        ("ct-w4a16-act-order", "weight_scale", lambda x: x.to(torch.int8), "weight_scale is stored as I8"),
        ("ct-w4a16-act-order", "weight_g_idx", None, "lacks the tensor .*down_proj.weight_g_idx"),
        ("modelopt-fp8", "weight_scale", None, "lacks the tensor .*down_proj.weight_scale"),
        ("modelopt-fp8", "weight_scale", lambda x: x * torch.nan, "not a number"),
        ("modelopt-fp8", "weight", lambda x: x.to(torch.float8_e5m2), "weight is stored as F8_E5M2"),
        ("modelopt-fp8", "weight", lambda x: x.bfloat16(), "scales for weights that were never rounded"),
        ("modelopt-nvfp4", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
    ],
)
def test_a_broken_tensor_is_named(tmp_path, name, tensor, change, reason):
    copy = Copy(name, tmp_path)
    original = copy.tensors.pop(f"{DOWN}.{tensor}")
    copy.tensors |= {f"{DOWN}.{tensor}": change(original)} if change else {}
    with pytest.raises(ModelError, match=reason):
        copy.opened().load_privately(1)


@pytest.mark.parametrize(
    ("name", "tensor"), [("awq", "model.layers.0.mlp.act.scales"), ("modelopt-nvfp4", f"{DOWN}.pre_quant_scale")]
)
def test_a_tensor_that_scales_activations_is_refused(tmp_path, name, tensor):
    copy = Copy(name, tmp_path)
    copy.tensors[tensor] = torch.ones(96)
    with pytest.raises(ModelError, match=f"scaled .*{tensor}"):
        copy.opened()


def test_a_file_that_shrinks_while_loading_is_named(tmp_path):
    checkpoint, file = Copy("awq", tmp_path).opened(), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is cut off"):
        checkpoint.load_privately(1)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [*((ACT_ORDER, x) for x in ("qweight", "scales", "qzeros", "g_idx")), ("modelopt-nvfp4", "weight_scale_2")],
)
def test_the_digest_covers_all_that_makes_a_weight(tmp_path, name, tensor):
    copy = Copy(name, tmp_path)
    before, original = digest_of(copy.opened()), copy.tensors[f"{DOWN}.{tensor}"]
    copy.tensors[f"{DOWN}.{tensor}"] = original.flip(0) if original.dim() else original * 2
    assert digest_of(copy.opened()) != before


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        (ACT_ORDER, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
    ],
)
def test_the_options_may_be_in_a_file_of_their_own(tmp_path, name, file, options):
    copy = Copy(name, tmp_path)
    expected = copy.opened().load_privately(1).tensor
    del copy.config[KEY]
    (tmp_path / file).write_text(json.dumps(options))
    assert torch.equal(copy.opened().load_privately(1).tensor, expected)
    (tmp_path / file).write_text("[]")
    with pytest.raises(ModelError, match=f"{file} is not valid"):
        copy.opened()


def test_auto_gptqs_own_name_for_the_file_is_found(tmp_path):
    folder = Copy("gptq-4", tmp_path).saved("gptq_model-4bit-32g.safetensors")
    assert Checkpoint(folder, "auto").weights.codings[f"{DOWN}.weight"].format.element == "uint4"


@pytest.mark.parametrize("name", [ACT_ORDER, "awq-moe", "modelopt-nvfp4"])
def test_the_arena_is_the_same_however_few_rows_are_unpacked_at_once(tmp_path, monkeypatch, name):
    checkpoint = Copy(name, tmp_path).opened()
    whole = checkpoint.load_privately(1).tensor
    monkeypatch.setattr(sources, "CODES_AT_ONCE", 5 * 96)
    assert torch.equal(checkpoint.load_privately(1).tensor, whole)


def test_the_manifest_carries_the_codings(tmp_path):
    manifest = Copy(ACT_ORDER, tmp_path).opened().manifest
    assert manifest.codings[f"{DOWN}.weight"].format.reordered
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(manifest), type=Manifest) == manifest


@pytest.mark.parametrize(
    ("name", "module", "shape"),
    [
        (ACT_ORDER, "model.layers.0.self_attn.k_proj", (32, 64)),
        (ACT_ORDER, "model.layers.0.mlp.up_proj", (96, 64)),
        ("gptq-moe-act-order", f"{EXPERTS}.1.up_proj", (64, 64)),
        ("awq-moe", f"{EXPERTS}.2.down_proj", (64, 64)),
    ],
)
def test_one_of_a_stack_may_be_left_plain(tmp_path, name, module, shape):
    copy = Copy(name, tmp_path)
    expected = copy.logprobs()
    copy.expand(module, *shape)
    torch.testing.assert_close(copy.logprobs(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "modules", "shape"),
    [
        (ACT_ORDER, ["model.layers.0.self_attn.k_proj"], (32, 64)),
        ("gptq-moe-act-order", [f"{EXPERTS}.1.up_proj"], (64, 64)),
        ("gptq-moe-act-order", [f"{EXPERTS}.0.gate_proj", f"{EXPERTS}.0.up_proj"], (64, 64)),
    ],
)
def test_some_of_a_stack_may_have_another_order(tmp_path, name, modules, shape):
    copy = Copy(name, tmp_path)
    before = copy.logprobs()
    copy.tensors |= {f"{module}.g_idx": copy.tensors[f"{module}.g_idx"].sort().values for module in modules}
    coded = copy.logprobs()
    for module in modules:
        copy.expand(module, *shape)
    torch.testing.assert_close(coded, copy.logprobs(), atol=2e-5, rtol=0)
    assert not torch.allclose(coded, before, atol=1e-3)


def test_experts_stay_coded_if_only_some_need_zero_points(tmp_path):
    copy, module = Copy("awq-moe", tmp_path), f"{EXPERTS}.0.down_proj"
    copy.tensors[f"{module}.qzeros"] = torch.full_like(copy.tensors[f"{module}.qzeros"], 0x88888888 - 2**32)
    assert copy.opened().weights.codings[f"{EXPERTS}.down_proj"].format.zero_points
    coded = copy.logprobs()
    copy.expand(module, 64, 64)
    torch.testing.assert_close(coded, copy.logprobs(), atol=2e-5, rtol=0)


def test_a_quantized_head_is_used_though_the_config_ties_it(tmp_path):
    copy, rows = Copy("gptq-4", tmp_path), 96
    copy.config |= {"vocab_size": rows, "tie_word_embeddings": True}
    copy.tensors["model.embed_tokens.weight"] = copy.tensors["model.embed_tokens.weight"][:rows]
    del copy.tensors["lm_head.weight"]
    for name in "qweight", "qzeros", "scales":
        copy.tensors[f"lm_head.{name}"] = copy.tensors[f"model.layers.0.mlp.up_proj.{name}"].flip(0)
    assert copy.opened().weights.codings["lm_head.weight"].format.element == "uint4"


@pytest.mark.parametrize("name", [ACT_ORDER, "awq-moe"])
def test_the_transformers_fallback_agrees_with_the_family(tmp_path, monkeypatch, name):
    copy = Copy(name, tmp_path)
    expected = copy.logprobs()
    monkeypatch.setattr(registry, "has_family", lambda architecture: False)
    assert copy.opened().info.fallback
    torch.testing.assert_close(copy.logprobs(), expected, atol=2e-5, rtol=0)


def test_gpt_oss_may_have_a_module_for_each_projection_of_each_expert(tmp_path):
    """llm-compressor saves it so, with the gate from the even columns."""
    case = families()["gpt_oss"].CASES[0]
    config = json.dumps({"architectures": [case.architecture]} | case.options)
    (tmp_path / "config.json").write_text(config)
    declared = registry.build(config.encode(), "float32", None).weights.declared
    fused = {part.name: torch.randn(part.shape) for weight in declared for part in weight.parts}
    apart = {name: x for name, x in fused.items() if ".experts." not in name}
    for name in fused.keys() - apart.keys():
        prefix, kind = name.rpartition(".")[0], "bias" if name.endswith("bias") else "weight"
        for expert, x in enumerate(fused[name]):
            own = {"gate": x[..., ::2], "up": x[..., 1::2]} if "gate_up" in name else {"down": x}
            apart |= {f"{prefix}.{expert}.{which}_proj.{kind}": y.t().contiguous().clone() for which, y in own.items()}
    arenas = []
    for tensors in fused, apart:
        save_file(tensors, tmp_path / "model.safetensors")
        arenas.append(Checkpoint(tmp_path, "float32").load_privately(1).tensor)
    assert torch.equal(*arenas)
