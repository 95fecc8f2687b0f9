"""Adapters with random factors, as peft itself saves them."""

import warnings
from copy import deepcopy

import torch


class Written:
    """`options` are a LoraConfig's. `gain` is about how much a layer's result changes, at a scale of 1."""

    def __init__(self, model, folder, *, seed=0, gain=0.3, **options):
        import peft

        self.folder = folder
        torch.manual_seed(seed)
        with warnings.catch_warnings(action="ignore"):
            self.model = peft.get_peft_model(deepcopy(model), peft.LoraConfig(**options)).eval()
            for name, factor in self.model.named_parameters():
                if ".lora_" in name and "vision" not in name:  # Training on text leaves a vision tower's B at zero.
                    noise = torch.randn(factor.shape) / factor.shape[-1] ** 0.5
                    factor.data.copy_((noise * gain if "lora_B" in name else noise).bfloat16())
            self.model.save_pretrained(folder)

    def logprobs(self, tokens):
        with torch.inference_mode():
            logits = self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits
        return logits[0, :-1].double().log_softmax(-1)
