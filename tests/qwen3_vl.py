"""A tiny Qwen3-VL with its processor's files, chats for it, and what transformers makes of them."""

import base64
import io
import json
from hashlib import sha256

import av
import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

from greenroom.messages.media import Medium
from greenroom.models.processors.processor import Prepared
from tests.checkpoints import write_tokenizer
from tests.models.families.cases import VOCAB_SIZE
from tests.models.families.saved import Saved
from tests.models.families.tiny.qwen3_vl import CASES
from tests.videos import WEBM, frame_pixels, video_bytes

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_SHARED = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
IMAGES = _SHARED | {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
IMAGES |= {"size": {"shortest_edge": 256, "longest_edge": 2500}}
VIDEOS = _SHARED | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
VIDEOS |= {"size": {"shortest_edge": 1024, "longest_edge": 6000}}


def image(width, height):
    Image.fromarray(frame_pixels(width, width, height)).save(file := io.BytesIO(), "PNG")
    return "image", file.getvalue()


def video(*arguments, **options):
    return "video", video_bytes(*arguments, **options)


# Each is one turn, of texts and of (kind, file).
CHATS = {
    "text": ["There is nothing to see."],
    "image": [image(70, 45), "What is this?"],
    "images": ["Compare", image(20, 61), image(9, 7), "with", image(20, 61), "please."],
    "video": [video(11), "What happens?"],
    "mix": [video(5, (32, 48), WEBM), "and", image(70, 45), "then", video(3, (6, 20))],
}


def messages(parts):
    """As the openai client takes them."""

    def part(kind, data):
        url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}

    content = [{"type": "text", "text": x} if isinstance(x, str) else part(*x) for x in parts]
    return [{"role": "user", "content": content}]


def write_processor(folder, images=IMAGES, videos=VIDEOS):
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(videos))
    write_tokenizer(folder, VOCAB_SIZE - len(TOKENS))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))


def reference_processor(folder):
    """transformers', but for the two steps on video that need torchvision. scripts/compare-video covers those."""
    from transformers import AutoTokenizer, Qwen2VLImageProcessorPil, Qwen3VLProcessor
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import BaseVideoProcessor, Qwen3VLVideoProcessor

    class WithPillow(BaseVideoProcessor):
        def resize(self, image, size, resample):
            frames = (Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in image[0])
            resized = np.stack([frame.resize((size.width, size.height), resample) for frame in frames])
            return torch.from_numpy(resized).permute(0, 3, 1, 2)[None].contiguous()

        def normalize(self, image, mean, std, **_):
            return (image - mean[:, None, None]) / std[:, None, None]

    class Videos(Qwen3VLVideoProcessor, WithPillow):
        pass

    class Processor(Qwen3VLProcessor):
        def check_argument_for_proper_class(self, *_):
            pass

    images, videos = (
        Qwen2VLImageProcessorPil.from_pretrained(folder),
        Videos.from_pretrained(folder, do_convert_rgb=False),
    )
    return Processor(images, AutoTokenizer.from_pretrained(folder), videos, TEMPLATE)


def reference_inputs(processor, parts):
    """The chat's text, and the model's arguments."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": x[0]} for x in parts]
    text = processor.tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    media = {"images": [Image.open(io.BytesIO(x[1])) for x in parts if x[0] == "image"] or None}
    if decoded := [decode_all(x[1]) for x in parts if x[0] == "video"]:
        media["videos"], media["video_metadata"] = map(list, zip(*decoded, strict=True))
    return text, processor(text=text, **media, return_tensors="pt")


def decode_all(data):
    with av.open(io.BytesIO(data)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, {"total_num_frames": len(frames), "fps": float(container.streams.video[0].average_rate)}


def prepare(processor, parts, folder):
    """What the tokenizer would store for each medium."""
    media = []
    for kind, data in (x for x in parts if not isinstance(x, str)):
        (path := folder / kind).write_bytes(data)
        media.append(Prepared(Medium(kind, sha256(data).hexdigest()), processor.prepare(kind, path)))
    return media


class Tiny(Saved):
    def __init__(self, root):
        super().__init__(CASES[0], root)
        write_processor(self.folder)
        self.processor = reference_processor(self.folder)

    def continuation(self, parts, count, adapted=None):
        """The greedy tokens, and [token, vocabulary] of logprobs."""
        _, inputs = reference_inputs(self.processor, parts)
        inputs.pop("video_metadata", None)
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        made = (adapted or self.model).generate(**inputs, max_new_tokens=count, eos_token_id=None, **outputs)
        return made.sequences[0, -count:].tolist(), torch.cat(made.logits).double().log_softmax(-1)
