"""Opens a client's video or audio with FFmpeg, which is given that one file and can reach nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from greenroom.models.processors.processor import MediaError

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

MAX_FRAME_PIXELS = 4096 * 2304

_USUAL = {"video": "MP4, MOV, WebM, MKV, AVI or GIF", "audio": "WAV, MP3, FLAC, OGG, M4A or WebM"}
# Each holds its own data, unlike a playlist. With no protocol, not even a MOV's references can be followed.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,wav,w64,mp3,flac,aac,aiff,caf,amr,au"
_CONTAINER_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "max_streams": "64"}
# A decoder counts its padding as pixels.
_DECODER_OPTIONS = {"threads": "1", "max_pixels": str(MAX_FRAME_PIXELS * 5 // 4)}


@contextmanager
def open_stream(path: Path, kind: Literal["video", "audio"]) -> Iterator[tuple["InputContainer", "Stream"]]:
    """The first stream of a kind, to decode on the calling thread. FFmpeg's errors in the block become `MediaError`."""
    try:
        import av
    except ImportError:
        raise MediaError(f"Reading {kind} needs PyAV: in Greenroom's clone, pip install '.[{kind}]'.") from None

    if not path.stat().st_size:
        raise MediaError(f"The {kind} file is empty.")
    with path.open("rb") as file:
        try:
            container = av.open(
                file, "r", options=_DECODER_OPTIONS, container_options=_CONTAINER_OPTIONS, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError):
            raise MediaError(f"The {kind} file is damaged, or is not in a format such as {_USUAL[kind]}.") from None
        with container:
            cover = av.stream.Disposition.attached_pic
            stream = next((x for x in container.streams if x.type == kind and cover not in x.disposition), None)
            if stream is None:
                raise MediaError(f"The file has no {kind} in it.")
            if stream.codec_context is None:
                raise MediaError(f"The {kind} is in a codec that FFmpeg can't decode.")
            stream.codec_context.thread_count = 1
            stream.codec_context.options = dict(_DECODER_OPTIONS)
            try:
                yield container, stream
            except (av.FFmpegError, OSError) as error:
                raise MediaError(f"The {kind} can't be decoded: {error.strerror}.") from None
