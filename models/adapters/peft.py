"""Matches the tensors in a PEFT folder with a model's linear layers. Whatever would not be applied is refused."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from greenroom.messages.linears import ANY_EXPERT, LinearLayer
from greenroom.models.adapters.config import LoraConfig, read_config
from greenroom.models.adapters.files import CONFIG_FILE, WEIGHTS_FILE
from greenroom.models.adapters.numbers import Floats, read_stretches, read_whole, require_floats
from greenroom.models.errors import AdapterError, ModelError
from greenroom.models.headers import Entry, list_files, read_header, spellings

_PICKLE_FILE = "adapter_model.bin"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9][0-9]{0,8})(?=\.)")
_OTHER_SENSES = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector|encoder)\."
)
_WRAPPED = ".base_layer"  # What PEFT calls the layer within each of its own.


class Change(NamedTuple):
    """A layer's weight gains `scale * B @ A`."""

    layer: LinearLayer
    expert: int | None  # Which of a layer's modules it is, if there is one for each expert.
    a: Entry
    b: Entry
    scale: float
    transposed: bool = False  # That is the change to fused experts' transposes.

    def factors(self) -> Iterator[tuple[int | None, Floats, Floats]]:
        """For each matrix: its expert, [rank, inputs] and [outputs, rank]."""
        a, b = read_whole(self.a), read_whole(self.b)
        if not self.layer.is_fused:
            yield self.expert, a, b
            return
        for expert, own_a in enumerate(np.split(a, self.layer.experts)):
            own_b = b[:, expert :: self.layer.experts]
            yield (expert, own_b.T, own_a.T) if self.transposed else (expert, own_a, own_b)


class Contents(NamedTuple):
    changes: list[Change]
    copies: dict[str, Entry]  # Of the base model's own tensors, which PEFT saves when the head is a target.


def check_adapter(folder: Path, linears: Sequence[LinearLayer], base_folder: Path) -> None:
    """Raises `AdapterError` unless it can be served on the checkpoint in `base_folder`. It reads all of the adapter."""
    changes, copies = read_adapter(folder, linears)
    with _as_adapter_errors():
        for change in changes:
            if not all(np.isfinite(x).all() for tensor in (change.a, change.b) for x in read_stretches(tensor)):
                raise AdapterError(f"the factors for {change.layer.name} hold a NaN or an infinity")
        if copies:
            _check_copies(copies, base_folder)


def read_adapter(folder: Path, linears: Sequence[LinearLayer]) -> Contents:
    """Checks the config and the header."""
    config = read_config(folder)
    if (folder / _PICKLE_FILE).exists() and not (folder / WEIGHTS_FILE).exists():
        raise AdapterError(f"{_PICKLE_FILE} is a pickle, which can run code: save the adapter as {WEIGHTS_FILE}")
    with _as_adapter_errors():
        factors, copies = _sort_tensors(read_header(folder / WEIGHTS_FILE))
        changes = _Matcher(config, linears).match(factors)
    if not changes:
        raise AdapterError("the adapter changes none of the model's layers")
    if refused := next((change.layer for change in changes if change.layer.refusal), None):
        raise AdapterError(f"the adapter can't change {refused.name}: {refused.refusal}")
    return Contents(changes, copies)


def without_expert(name: str) -> tuple[str, int | None]:
    """A module's name as a `LinearLayer` has it, and the expert's number that was in it."""
    found = _EXPERT.search(name)
    return (_EXPERT.sub(ANY_EXPERT, name, 1), int(found[0])) if found else (name, None)


class _Factors(NamedTuple):
    module: str
    a: Entry
    b: Entry


def _sort_tensors(tensors: Mapping[str, Entry]) -> tuple[list[_Factors], dict[str, Entry]]:
    halves: dict[str, dict[str, Entry]] = {}
    copies = {}
    for stored_name, tensor in tensors.items():
        name = stored_name.removeprefix(_PREFIX)
        require_floats(name, tensor)
        if factor := _FACTOR.fullmatch(name):
            halves.setdefault(factor[1], {})[factor[2]] = tensor
        elif ".lora_embedding_" in name:
            raise AdapterError(f"the adapter has {name}, but LoRA on an embedding is not supported")
        elif name.endswith((".weight", ".bias")) and ".lora_" not in name:
            copies[name.replace(_WRAPPED, "")] = tensor
        else:
            raise AdapterError(f"the adapter has {name}, which is no part of plain LoRA")
    for module, pair in halves.items():
        if len(pair) < 2:
            raise AdapterError(f"{module} needs both a lora_A and a lora_B")
        if any(len(tensor.shape) != 2 for tensor in pair.values()):
            raise AdapterError(f"the factors for {module} are not matrices, and only linear layers are supported")
    return [_Factors(module.replace(_WRAPPED, ""), x["A"], x["B"]) for module, x in halves.items()], copies


class _Matcher:
    def __init__(self, config: LoraConfig, linears: Sequence[LinearLayer]) -> None:
        self._config = config
        self._modules = {name: x for x in linears if not x.is_fused for name in spellings(x.name)}
        self._fused: dict[str, list[LinearLayer]] = {}  # By the module that holds them.
        for layer in (layer for layer in linears if layer.is_fused):
            for name in spellings(layer.name.rpartition(".")[0]):
                self._fused.setdefault(name, []).append(layer)

    def match(self, all_factors: Sequence[_Factors]) -> list[Change]:
        changes = [
            self._of_experts(factors) if factors.module in self._fused else self._of_module(factors)
            for factors in all_factors
            if not _is_idle(factors)
        ]
        for (layer, _), count in Counter((change.layer, change.expert) for change in changes).most_common(1):
            if count > 1:
                raise AdapterError(f"the adapter changes {layer.name} twice")
        if len({change.layer.is_fused for change in changes if change.layer.experts}) > 1:
            raise AdapterError("the adapter changes experts both as modules and as fused tensors")
        return _orient_squares(changes)

    def _of_module(self, factors: _Factors) -> Change:
        module, a, b = factors
        name, expert = without_expert(module)
        layer = self._modules.get(name)
        if layer is None or (-1 if expert is None else expert) not in (range(layer.experts) or (-1,)):
            raise AdapterError(f"the adapter changes {module}, and this model has no such linear layer")
        target = f"{module}.weight" if self._config.targets_parameter(f"{module}.weight") else module
        _require_shapes(factors, self._config.rank(target), layer.outputs, layer.inputs)
        return Change(layer, expert, a, b, self._config.scale(target))

    def _of_experts(self, factors: _Factors) -> Change:
        """The names don't say which of the module's tensors is meant, but the shapes do."""
        module, a, b = factors
        sides = b.shape[0], a.shape[1]
        layer = next((x for x in self._fused[module] if sorted(sides) == sorted((x.outputs, x.inputs))), None)
        if layer is None:
            raise AdapterError(f"the factors for {module} make matrices of {list(sides)}, which its experts don't have")
        target = f"{module}.{layer.name.rpartition('.')[2]}"
        _require_shapes(factors, self._config.rank(target) * layer.experts, *sides)
        return Change(layer, None, a, b, self._config.scale(target), transposed=sides[0] != layer.outputs)


def _is_idle(factors: _Factors) -> bool:
    """A target such as q_proj also matches in a vision tower, whose B stays zero if only text is trained on."""
    if not _OTHER_SENSES.search(factors.module):
        return False
    if any(stretch.any() for stretch in read_stretches(factors.b)):
        raise AdapterError(f"the adapter changes {factors.module}, but only the language model can be adapted")
    return True


def _require_shapes(factors: _Factors, rank: int, outputs: int, inputs: int) -> None:
    for letter, tensor, shape in ("A", factors.a, (rank, inputs)), ("B", factors.b, (outputs, rank)):
        if tensor.shape != shape:
            raise AdapterError(
                f"{factors.module}.lora_{letter} has the shape {list(tensor.shape)}, but this model and the rank in "
                f"{CONFIG_FILE} imply {list(shape)}"
            )


def _orient_squares(changes: list[Change]) -> list[Change]:
    """Which side of fused experts A is on depends on the model and on PEFT's version. Only an oblong shows it."""

    def is_square(change: Change) -> bool:
        return change.layer.is_fused and change.layer.outputs == change.layer.inputs

    shown = {change.transposed for change in changes if change.layer.is_fused and not is_square(change)}
    if len(shown) != 1 and (square := next(filter(is_square, changes), None)):
        raise AdapterError(
            f"{square.layer.name} is square, and nothing shows which way round its factors are: "
            "the adapter must change the experts' other projection too"
        )
    return [change._replace(transposed=True in shown) if is_square(change) else change for change in changes]


def _check_copies(copies: Mapping[str, Entry], base_folder: Path) -> None:
    base = {name: tensor for file in list_files(base_folder) for name, tensor in read_header(file).items()}
    by_name = {x: tensor for name, tensor in base.items() for x in spellings(name.replace("language_model.", ""))}
    for name, copy in copies.items():
        # A head may be stored under another name, such as that of the embedding that it is tied to.
        named = base.get(name) or by_name.get(name)
        originals = [tensor for tensor in ([named] if named else base.values()) if tensor.shape == copy.shape]
        if not originals:
            raise AdapterError(
                f"the adapter has a {name} of {list(copy.shape)}, which this model lacks: added vocabulary and added "
                "modules are not supported"
            )
        if not any(_is_copy(name, copy, original) for original in originals):
            trained = "a trained bias" if name.endswith(".bias") else "a fully trained module"
            raise AdapterError(f"the adapter's {name} is not the model's, and {trained} is not supported")


def _is_copy(name: str, copy: Entry, original: Entry) -> bool:
    """It may have been rounded to 16 bits for training."""
    require_floats(f"the model's {name}", original)
    pairs = zip(read_stretches(copy), read_stretches(original), strict=True)
    return all(np.allclose(ours, theirs, rtol=2**-8, atol=2**-24) for ours, theirs in pairs)


@contextmanager
def _as_adapter_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AdapterError(f"can't read {Path(error.filename or WEIGHTS_FILE).name}: {error.strerror}") from None
    except ModelError as error:
        raise AdapterError(str(error)) from None
