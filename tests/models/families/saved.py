"""A case's random model in transformers, and its checkpoints."""

import json
from copy import deepcopy
from functools import cached_property

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import EOS_TOKEN_ID, write_tokenizer
from tests.models.families.cases import VOCAB_SIZE

SPECIAL_IDS = {"bos_token_id": None, "eos_token_id": EOS_TOKEN_ID, "pad_token_id": None}


class Saved:
    def __init__(self, case, root):
        import transformers

        self._case, self._root = case, root
        kind = getattr(transformers, case.architecture)
        transformers.logging.disable_progress_bar()
        # Only the eager versions do all that a config asks, such as soft-capping, and take any size.
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        config = kind.config_class(**SPECIAL_IDS | deepcopy(case.options))
        torch.manual_seed(0)
        self.model = kind._from_config(config, **eager).eval()
        randomize(self.model)

    @cached_property
    def folder(self):
        """As transformers saves it by default: its own spelling of the config, and the tensors' published names."""
        self.model.save_pretrained(self._root / "saved")
        write_tokenizer(self._root / "saved", VOCAB_SIZE)
        return self._root / "saved"

    @cached_property
    def respelled_folder(self):
        """The case's own spelling of the config, and the tensors as transformers holds them, in shards of bfloat16."""
        folder, case = self._root / "respelled", self._case
        self.model.save_pretrained(folder, save_original_format=False, max_shard_size="200KB")
        (folder / "config.json").write_text(json.dumps({"architectures": [case.architecture]} | case.options))
        for file in folder.glob("*.safetensors"):
            save_file({(case.rename or str)(name): x.bfloat16() for name, x in load_file(file).items()}, file)
        return folder

    def logprobs(self, tokens):
        with torch.inference_mode():
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].double().log_softmax(-1)


def randomize(model):
    """Every parameter and saved buffer, to values that bfloat16 holds exactly."""
    for tensor in {x.data_ptr(): x for x in model.state_dict().values() if x.is_floating_point()}.values():
        noise = torch.randn(tensor.shape)
        # A gain above 1 makes attention pick out single tokens, so that a wrong key or position changes the answer.
        values = noise * 1.5 / tensor.shape[-1] ** 0.5 if tensor.dim() > 1 else tensor + 0.2 * noise
        tensor.copy_(values.bfloat16())
