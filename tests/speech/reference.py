"""What transformers makes of some audio."""

import numpy as np
import torch
from transformers import WhisperFeatureExtractor

from tests.speech.sounds import RATE_HZ


def features_of(model, samples):
    window_s = model.config.max_source_positions // 50
    whole = {"truncation": False, "padding": "longest"} if len(samples) > window_s * RATE_HZ else {}
    extractor = WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=window_s)
    return extractor(np.float32(samples), sampling_rate=RATE_HZ, return_tensors="pt", **whole).input_features


def segments_of(model, samples, **options):
    """The start, the end and the tokens of text of each segment that has any."""
    options = {"task": "transcribe", "return_timestamps": True, "return_segments": True} | options
    [segments] = model.generate(features_of(model, samples), **options)["segments"]
    found = [(round(float(x["start"]), 2), round(float(x["end"]), 2), text_ids(model, x["tokens"])) for x in segments]
    return [segment for segment in found if segment[2]]


def as_compared(model, segments):
    return [(segment.start, segment.end, text_ids(model, segment.tokens)) for segment in segments]


def text_ids(model, tokens):
    return [int(token) for token in tokens if token < model.config.eos_token_id]


@torch.no_grad()
def logprobs_after(model, samples, tokens):
    """[position, token]."""
    return model(features_of(model, samples), decoder_input_ids=torch.tensor([tokens])).logits[0].log_softmax(1)
