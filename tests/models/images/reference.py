"""What transformers makes of a chat with images."""

from functools import cached_property

import torch


class Reference:
    def __init__(self, folder):
        self._folder = folder

    @cached_property
    def processor(self):
        import transformers

        transformers.logging.disable_progress_bar()
        return transformers.AutoProcessor.from_pretrained(self._folder, backend="pil")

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

    def errors(self, parts, tops):
        """`tops` has the logprobs by id at each place in a greedy answer, the likeliest first."""
        logprobs = self._logprobs(self.inputs(*parts), [next(iter(top)) for top in tops])
        ours = torch.tensor([list(top.values()) for top in tops], dtype=torch.float64)
        theirs = logprobs.gather(1, torch.tensor([list(top) for top in tops]))
        # The last column would show a likelier token that the answer passed over.
        return torch.cat([ours - theirs, ours[:, :1] - logprobs.amax(1, keepdim=True)], 1).abs()

    def _logprobs(self, inputs, answer):
        given = torch.tensor([answer[:-1]], dtype=torch.long)
        more = {"input_ids": given, "attention_mask": torch.ones_like(given), "token_type_ids": torch.zeros_like(given)}
        inputs = {name: torch.cat([x, more[name]], 1) if name in more else x for name, x in inputs.items()}
        with torch.inference_mode():
            return self.model(**inputs, use_cache=False).logits[0, -len(answer) :].double().log_softmax(-1)
