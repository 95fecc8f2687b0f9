"""Variants that are refused by name, from the config alone."""

import json

import pytest

from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.checkpoints import TINY_CONFIG

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}


def compressed(weights=None, **options):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}} | options


def open_with(folder, options, quantization=None):
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | {"quantization_config": options}))
    return Checkpoint(folder, "auto", quantization, dummy=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (GPTQ | {"bits": 2}, "2-bit GPTQ"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"dynamic": {".*mlp": {"bits": 3}}}, "3-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the marlin packing"),
        (GPTQ | {"is_marlin_format": True}, "GPTQ in the marlin packing"),
        (GPTQ | {"format": "bitblas"}, "GPTQ in the bitblas packing"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "an adapter that corrects"),
        (GPTQ | {"group_size": 24}, "a group size of 24"),
        (GPTQ | {"bits": "four"}, "not valid in quantization_config.*bits"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "bad pattern"),
        (AWQ | {"version": "GEMV"}, "AWQ in the GEMV packing"),
        (AWQ | {"version": "marlin"}, "AWQ in the marlin packing"),
        (AWQ | {"backend": "llm-awq"}, "AWQ in the llm-awq packing"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "2-bit AutoRound"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data type mx_fp"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "auto_round:llm_compressor packing"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True}}, "a rotation"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics is inverse"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "not valid.*weight_block_size"),
        (compressed({"num_bits": 3}), "3-bit compressed-tensors"),
        (compressed({"num_bits": 6, "type": "float"}), "6-bit weights of type float"),
        (compressed({"type": "float", "symmetric": False}), "asymmetric 8-bit weights of type float"),
        (compressed(format="marlin-24"), "marlin-24 format"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask sparsity"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transforms"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "NVFP4_AWQ"}}}, "NVFP4_AWQ"),
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes.*the supported methods are gptq, awq"),
        ({"load_in_8bit": True}, "quantized with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "names no quant_method"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(tmp_path, options, reason):
    with pytest.raises(ModelError, match=reason):
        open_with(tmp_path, options)


@pytest.mark.parametrize(
    ("options", "flag", "reason"),
    [
        (GPTQ, "int4", "--quantization int4 can't be applied to a quantized checkpoint"),
        (GPTQ, "awq", "--quantization awq doesn't fit the checkpoint, which is gptq"),
        (None, "fp8", "--quantization fp8 needs a checkpoint in that format"),
    ],
)
def test_a_flag_that_does_not_fit_the_checkpoint_is_refused(tmp_path, options, flag, reason):
    with pytest.raises(ModelError, match=reason):
        open_with(tmp_path, options, flag)


def test_vllms_name_for_the_format_changes_nothing(tmp_path):
    assert open_with(tmp_path, GPTQ, "gptq_marlin").info == open_with(tmp_path, GPTQ).info
