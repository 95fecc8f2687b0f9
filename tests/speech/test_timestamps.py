"""The rules on timestamps, and the segments that they make, on random answers and against transformers."""

import random

import pytest
import torch
from transformers import GenerationConfig, WhisperForConditionalGeneration, WhisperTimeStampLogitsProcessor

from greenroom.actors.executor.steering import Steering
from greenroom.gateway.speech.subtitles import srt, vtt
from greenroom.gateway.speech.window import Segment, Window
from greenroom.messages.requests import Delta, Job, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.messages.speech import Recording
from greenroom.messages.steps import Rules, Terms, Timestamps

END, FIRST, STOP = 20, 22, 53
RULES = Rules(bad_words=((FIRST - 1,),), timestamps=Timestamps(FIRST, STOP, END, FIRST + 3))
JOB = Job((0,), Sampling(), Stopping(99), rules=RULES, recording=Recording(5.0, 500, 0.01, 60, FIRST, "english"))


def allowed_after(output):
    steering = Steering(Terms(Sampling(), 1, rules=RULES), None)
    mask = steering.allowed_after([FIRST, *output])
    return sorted({x for x in range(STOP) if mask[x // 8] >> x % 8 & 1} - {*steering.banned([FIRST, *output], mask)})


def random_answer(seed):
    rng, output = random.Random(seed), []
    while len(output) < 12 and END not in output:
        allowed = allowed_after(output)
        output.append(rng.choices(allowed, [8 if token == END else 1 for token in allowed])[0])
    return output


def heard_in(answer, *, may_rewind=True):
    window, last = Window(JOB, 100, 0.0, may_rewind=may_rewind), "stop" if END in answer else "length"
    reasons = [*[None] * (len(answer) - 1), last]
    deltas = [Delta("", 0, 0, x, 0, f"{x} ", finish_reason=reason) for x, reason in zip(answer, reasons, strict=True)]
    heard = [heard for delta in deltas for heard in window.take(delta)]
    segments = [x for x in heard if isinstance(x, Segment)]
    assert "".join(x.text for x in heard if isinstance(x, Delta)) == "".join(segment.text for segment in segments)
    return segments, window.next_frame


def test_the_masks_are_those_of_transformers():
    config = GenerationConfig(no_timestamps_token_id=FIRST - 1, eos_token_id=END, max_initial_timestamp_index=3)
    processor = WhisperTimeStampLogitsProcessor(config, begin_index=1, _detect_timestamp_from_logprob=False)
    for answer in map(random_answer, range(200)):
        for output in (answer[:length] for length in range(len(answer))):
            scores = processor(torch.tensor([[FIRST, *output]]), torch.zeros(1, STOP))[0]
            assert allowed_after(output) == scores.isfinite().nonzero().flatten().tolist()


def test_segments_and_seeking_are_those_of_transformers():
    for answer in map(random_answer, range(500)):
        tokens = torch.tensor([token for token in answer if token != END])
        expected, moved_frames = WhisperForConditionalGeneration._retrieve_segment(
            tokens, [None], torch.tensor([1.0]), FIRST, torch.tensor([60]), 0.02, 0.01, 2, 0, 0, False, tokens
        )
        expected = [x for x in expected if (x["tokens"] < FIRST).any()]
        segments, next_frame = heard_in(answer)
        assert next_frame == 100 + moved_frames
        assert [x.text for x in segments] == ["".join(f"{t} " for t in x["tokens"] if t < FIRST) for x in expected]
        assert [x.start_s for x in segments] == pytest.approx([float(x["start"]) for x in expected])
        # Text that no timestamp closes lasts to the window's end. transformers ends it at its opening one.
        ends_s = [float(x["end"]) if x["tokens"][-1] >= FIRST else 1.6 for x in expected]
        assert [x.end_s for x in segments] == pytest.approx(ends_s)


def test_a_window_that_may_not_rewind_keeps_its_tail():
    answer = [FIRST, 5, FIRST + 1, FIRST + 1, 6, END]
    assert heard_in(answer)[1] == 102
    segments, next_frame = heard_in(answer, may_rewind=False)
    assert ([(x.start_s, x.end_s, x.text) for x in segments], next_frame) == ([(1, 1.02, "5 "), (1.02, 1.6, "6 ")], 160)


def test_text_stays_text_in_subtitles():
    texts = [" <i>a & b\n\n2\n00:01 --> 00:02 {\\an8}", " ", " 1 < 2"]
    segments = [Segment(0, 3661.5, 3662.0, [], text, 0.0) for text in texts]
    assert srt(segments).replace("\N{WORD JOINER}", "_") == (
        "1\n01:01:01,500 --> 01:01:02,000\n<_i>a & b 2 00:01 --_> 00:02 {_\\an8}\n\n"
        "2\n01:01:01,500 --> 01:01:02,000\n1 < 2\n\n"
    )
    assert vtt(segments) == (
        "WEBVTT\n\n01:01:01.500 --> 01:01:02.000\n&lt;i&gt;a &amp; b 2 00:01 --&gt; 00:02 {\\an8}\n\n"
        "01:01:01.500 --> 01:01:02.000\n1 &lt; 2\n\n"
    )
