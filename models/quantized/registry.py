"""From a checkpoint's config to its format."""

import json
from pathlib import Path
from typing import Any, cast, get_args

from greenroom.messages.config import QuantizationFlag
from greenroom.messages.model import Quantization
from greenroom.models.config import convert_config, parse_config
from greenroom.models.errors import ModelError
from greenroom.models.quantized.auto_round import AutoRound
from greenroom.models.quantized.awq import Awq
from greenroom.models.quantized.compressed import CompressedTensors
from greenroom.models.quantized.format import Format, unsupported
from greenroom.models.quantized.fp8 import Fp8
from greenroom.models.quantized.gptq import Gptq
from greenroom.models.quantized.modelopt import ModelOpt
from greenroom.models.quantized.mxfp4 import Mxfp4

KEY = "quantization_config"
FORMATS: dict[str, type[Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
}
_OTHER_NAMES = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
}
_OLD_FIELDS = {"w_bit": "bits", "q_group_size": "group_size"}
# The files that some writers keep the options in, and the method if they name none.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def with_quantization(config_json: bytes, folder: Path) -> bytes:
    """The same config, with its quantization_config at the top, wherever the checkpoint keeps that."""
    config = parse_config(config_json, dict[str, Any])
    if config.get(KEY):
        return config_json
    text_config = convert_config(config.get("text_config") or {}, dict[str, Any], "text_config")
    options = text_config.get(KEY) or config.get("compression_config") or _read_own_file(folder)
    return json.dumps(config | {KEY: options}).encode() if options else config_json


def find_format(options: dict[str, Any] | None) -> Format | None:
    """`options` is a quantization_config."""
    if not options:
        return None
    if isinstance(nested := options.get("quantization"), dict):
        options = {"quant_method": "modelopt"} | options | nested
    method = _method(options)
    if method not in FORMATS:
        raise unsupported(method, f"the supported methods are {', '.join(FORMATS)}")
    format = convert_config({_OLD_FIELDS.get(name, name): x for name, x in options.items()}, FORMATS[method], KEY)
    format.check()
    return format


def to_apply(asked: QuantizationFlag | None, format: Format | None) -> Quantization | None:
    """What `--quantization` leaves to do while loading. A method's name only states what the checkpoint should be."""
    if asked is None:
        return None
    if asked in get_args(Quantization):
        if format:
            raise ModelError(f"--quantization {asked} can't be applied to a quantized checkpoint: drop it")
        return cast(Quantization, asked)
    if format is None:
        raise ModelError(f"--quantization {asked} needs a checkpoint in that format, and this one is not quantized")
    if type(format) is not FORMATS[_OTHER_NAMES.get(asked, asked)]:
        method = next(name for name, kind in FORMATS.items() if kind is type(format))
        raise ModelError(f"--quantization {asked} doesn't fit the checkpoint, which is {method}: drop it")
    return None


def _method(options: dict[str, Any]) -> str:
    if method := options.get("quant_method"):
        return _OTHER_NAMES.get(str(method).lower(), str(method).lower())
    if "quant_algo" in options:
        return "modelopt"
    if options.get("load_in_4bit") or options.get("load_in_8bit"):
        return "bitsandbytes"
    raise unsupported(f"a {KEY} that names no quant_method, such as MLX's")


def _read_own_file(folder: Path) -> dict[str, Any] | None:
    for name, method in _OWN_FILES.items():
        if (folder / name).exists():
            try:
                return {"quant_method": method, **json.loads((folder / name).read_bytes())}
            except (OSError, ValueError, TypeError, RecursionError) as error:
                raise ModelError(f"{folder / name} is not valid: {error}") from None
    return None
