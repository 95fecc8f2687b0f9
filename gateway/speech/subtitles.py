"""SubRip and WebVTT. No text can start a cue or pass for markup."""

import html
import re
from collections.abc import Iterable, Iterator

from greenroom.gateway.speech.window import Segment

# SubRip has no escapes, so an invisible joiner breaks up tags, overrides and arrows.
_WITHIN_MARKUP = re.compile(r"(?<=<)(?=[/\w])|(?<=\{)(?=\\)|(?<=--)(?=>)")
_JOINER = "\N{WORD JOINER}"


def srt(segments: Iterable[Segment]) -> str:
    cues = enumerate(_cues(segments, ","), 1)
    return "".join(f"{number}\n{times}\n{_WITHIN_MARKUP.sub(_JOINER, line)}\n\n" for number, (times, line) in cues)


def vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{times}\n{html.escape(line, quote=False)}\n\n" for times, line in _cues(segments, "."))
    return "".join(["WEBVTT\n\n", *cues])


def _cues(segments: Iterable[Segment], point: str) -> Iterator[tuple[str, str]]:
    for segment in segments:
        if line := " ".join(segment.text.split()):
            yield f"{_clock(segment.start_s, point)} --> {_clock(segment.end_s, point)}", line


def _clock(time_s: float, point: str) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"
