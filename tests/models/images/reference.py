"""What transformers makes of a chat with images."""

from functools import cached_property

import torch


class Reference:
    def __init__(self, folder):
        import transformers

        transformers.logging.disable_progress_bar()
        self._folder = folder
        self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    @cached_property
    def model(self):
        from transformers import AutoModelForImageTextToText

        return AutoModelForImageTextToText.from_pretrained(self._folder, dtype=torch.float32).eval()

    def text(self, *parts):
        """A user's turn, of texts and images, as the template writes it."""
        content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in parts]
        template = self.processor.chat_template or self.processor.tokenizer.chat_template
        messages = [{"role": "user", "content": content}]
        return self.processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)

    def inputs(self, *parts, **options):
        images = [part for part in parts if not isinstance(part, str)]
        return self.processor(images=[images], text=[self.text(*parts)], return_tensors="pt", **options)

    def logprobs(self, inputs, answer):
        """[token of the answer, vocabulary], from one pass over the prompt and the answer."""
        given = torch.tensor([answer[:-1]], dtype=torch.long)
        more = {"input_ids": given, "attention_mask": torch.ones_like(given), "token_type_ids": torch.zeros_like(given)}
        inputs = {name: torch.cat([x, more[name]], 1) if name in more else x for name, x in inputs.items()}
        with torch.inference_mode():
            return self.model(**inputs, use_cache=False).logits[0, -len(answer) :].double().log_softmax(-1)
