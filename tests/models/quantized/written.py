"""A case's quantized checkpoint, and the model that it stands for, in transformers."""

import json
import shutil
from functools import cached_property

import torch

from greenroom.kernels.reference.codes import dequantize
from greenroom.models.quantized.registry import KEY, find_format
from greenroom.models.quantized.site import Site
from greenroom.models.shards import Shards
from tests.models.quantized.writers import read, write


class Written:
    def __init__(self, case, saved, root):
        self._case, self._saved, self._root = case, saved, root
        self.original = read(saved.folder)
        self.folder = shutil.copytree(saved.folder, root / "quantized")
        write(self.folder, {name: x.bfloat16() for name, x in self.original.items()}, dtype="bfloat16")
        self.by_the_library = case.writer(self.folder)

    @cached_property
    def unpacked(self):
        """Every matrix that our reader finds quantized, as it reads it."""
        format, shards = find_format(json.loads((self.folder / "config.json").read_text())[KEY]), Shards(self.folder)

        def unpack(name, *shape, **layout):
            if (matrix := format.find(Site(shards, name, *shape, **layout))) is None:
                return None
            rows = matrix.read()(torch.arange(shape[0]))
            return dequantize(rows, matrix.coding, matrix.read_order())

        found = {}
        for name, plain in self.original.items():
            if plain.dim() == 2 and name.endswith(".weight"):
                found[name] = unpack(name, *plain.shape, transposed=False)
            elif plain.dim() == 3 and name.endswith("_proj"):
                count, inputs, outputs = plain.shape
                each = [unpack(name, outputs, inputs, transposed=True, experts=count, expert=x) for x in range(count)]
                found[name] = None if each[0] is None else torch.stack(each).mT
        return {name: weight for name, weight in found.items() if weight is not None}

    @cached_property
    def _dequantized_folder(self):
        """A fixture keeps no weights. Ours stand in for them, as test_weights.py shows that they are the same."""
        weights = read(self.folder) | (self.unpacked if self._case.kept else self.by_the_library)
        folder = shutil.copytree(self._saved.folder, self._root / "dequantized")
        write(folder, {name: weights[name].float() for name in self.original})
        return folder

    def model(self, dtype):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return type(self._saved.model).from_pretrained(self._dequantized_folder, dtype=dtype, **eager)

    def logprobs(self, tokens, dtype):
        model = self.model(dtype)
        with torch.inference_mode():
            return model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].double().log_softmax(-1)
