"""Opening all that goes in the arena: the model's checkpoint, and its drafter's if that has weights."""

from collections.abc import Callable
from pathlib import Path

from greenroom.kernels.device import Device
from greenroom.messages.config import Options
from greenroom.messages.layout import Rank
from greenroom.messages.speculation import Method, Speculation
from greenroom.models.draft import open_draft_model, open_eagle3, open_multi_token
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint

# Each is given the target and its folder. By now the supervisor has made the speculation's `model` a folder too.
_OPENERS: dict[Method, Callable[[Checkpoint, Path, Speculation, Options], Checkpoint]] = {
    "draft_model": open_draft_model,
    "eagle3": open_eagle3,
    "mtp": open_multi_token,
}


def open_checkpoint(options: Options, folder: Path, device: Device, rank: Rank = Rank()) -> Checkpoint:  # noqa: B008
    """Only a cast's first rank has the draft."""
    checkpoint = Checkpoint(
        folder,
        options.dtype,
        options.quantization,
        device,
        kv_coding=options.kv_coding,
        dummy=options.load_format == "dummy",
        trust_code=options.trust_remote_code,
        rank=rank,
    )
    speculation = options.speculative_config
    if speculation and (open_draft := _OPENERS.get(speculation.method)):
        try:
            checkpoint.add_draft(open_draft(checkpoint, folder, speculation, options))
        except ModelError as error:
            raise ModelError(f"--speculative-config: {error}") from error
    return checkpoint
