"""Opening a small model or a head to draft for a large model, and refusing one that can't."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from greenroom.messages.config import Options
from greenroom.messages.speculation import Speculation
from greenroom.models.errors import ModelError
from greenroom.models.heads import eagle3_config, multi_token
from greenroom.models.loading import AsHead, Checkpoint
from greenroom.models.vocabulary import load_vocabulary

# A CPU's draft step is as long as reading the weights takes. A GPU's is mostly launches, which codes don't shorten.
_CPU_QUANTIZATION: Final = "int8"


def open_draft_model(target: Checkpoint, target_folder: Path, speculation: Speculation, options: Options) -> Checkpoint:
    assert speculation.model
    folder = Path(speculation.model)
    draft = _open(folder, target, speculation, options)
    wanted_tokens = min(options.max_model_len or target.info.context_tokens, target.info.context_tokens)
    if (context_tokens := draft.info.context_tokens) < wanted_tokens:
        raise ModelError(
            f"the draft model's context of {context_tokens} tokens is shorter than the server's, {wanted_tokens}: "
            f"add --max-model-len {context_tokens}"
        )
    _compare_vocabularies(folder, target_folder)
    return draft


def open_eagle3(target: Checkpoint, target_folder: Path, speculation: Speculation, options: Options) -> Checkpoint:
    assert speculation.model
    try:
        return _open(Path(speculation.model), target, speculation, options, eagle3_config.flattened)
    except ModelError as error:
        raise ModelError(f"the head in {speculation.model} can't draft for this model: {error}") from error


def open_multi_token(target: Checkpoint, target_folder: Path, speculation: Speculation, options: Options) -> Checkpoint:
    """It is quantized as the model's other layers are, if they are."""
    speculation = replace(speculation, quantization=target.info.quantization)
    try:
        return _open(target_folder, target, speculation, options, multi_token.marked)
    except ModelError as error:
        raise ModelError(f"the model has no multi-token layer to draft with: {error}") from error


def _open(
    folder: Path, target: Checkpoint, speculation: Speculation, options: Options, as_head: AsHead | None = None
) -> Checkpoint:
    open_as = partial(
        Checkpoint,
        folder,
        target.info.dtype,
        device=target.device,
        kv_coding=target.info.kv_coding,
        dummy=options.load_format == "dummy",
        trust_code=options.trust_remote_code,
        target=target,
        as_head=as_head,
    )
    if speculation.quantization is None and target.device.name == "cpu":
        with suppress(ModelError):  # It may be quantized already. Any other fault is met again below.
            return open_as(_CPU_QUANTIZATION)
    return open_as(speculation.quantization)


def _compare_vocabularies(folder: Path, target_folder: Path) -> None:
    """Special tokens may differ, as fine-tunes rename them, and so may the rows that pad a vocabulary."""
    paths = folder / "tokenizer.json", target_folder / "tokenizer.json"
    if all(path.is_file() for path in paths) and paths[0].read_bytes() == paths[1].read_bytes():
        return
    own, theirs = load_vocabulary(folder), load_vocabulary(target_folder)
    special_ids = own.special_ids | theirs.special_ids
    for token, (piece, wanted) in enumerate(zip(own.pieces, theirs.pieces, strict=False)):
        if piece != wanted and piece and wanted and token not in special_ids:
            raise ModelError(
                f"the draft model has another vocabulary: its token {token} is {piece.decode(errors='replace')!r}, "
                f"and the model's is {wanted.decode(errors='replace')!r}"
            )
