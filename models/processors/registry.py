"""From a checkpoint to its processor."""

import pkgutil
from functools import cache
from pathlib import Path

from greenroom.models.config import Config, parse_config, read_config
from greenroom.models.processors.processor import Processor

_PROCESSORS = {
    "Gemma3ForConditionalGeneration": "gemma3:Gemma3Processor",
    "Idefics3ForConditionalGeneration": "smolvlm:SmolVlmProcessor",
    "SmolVLMForConditionalGeneration": "smolvlm:SmolVlmProcessor",
    "Qwen3VLForConditionalGeneration": "qwen3_vl:Qwen3VlProcessor",
    "WhisperForConditionalGeneration": "whisper:WhisperProcessor",
}


@cache
def load_processor(folder: Path) -> Processor | None:
    """None for a model that reads only text."""
    for architecture in parse_config(read_config(folder), Config).architectures or ():
        if name := _PROCESSORS.get(architecture):
            processor: Processor = pkgutil.resolve_name(f"{__package__}.{name}")(folder)
            return processor
    return None
