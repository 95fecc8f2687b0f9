"""LoRA adapters that PEFT wrote. Only `targets` and `resident` import torch."""
