"""The media of a recording: what each file was decoded to, or why it was refused. Messages hold only digests."""

import io
import os
import shutil
import tempfile
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import IO

import structlog

from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.media import StoredArrays
from greenroom.messages.config import Options
from greenroom.models.processors.processor import Arrays

log = structlog.get_logger()

_LEAST_FILE_BYTES = 1 << 16  # What a small file counts for, so that their number is bounded too.


class Album:
    def __init__(self, options: Options, fingerprint: str) -> None:
        assert options.record
        self._folder = Path(options.record) / "media"
        self._most_bytes = options.record_max_bytes // 2
        self._fingerprint = fingerprint

    def keep_arrays(self, digest: str, arrays: Path) -> None:
        with arrays.open("rb") as file:
            self._keep(self._path(digest, "arrays"), file)

    def keep_failure(self, digest: str, request_id: str, error: Exception) -> None:
        """It is kept by request, since another may have better luck with the same file."""
        self._keep(self._failure_path(digest, request_id, type(error)), io.BytesIO(str(error).encode()))

    def repeat_failure(self, digest: str, request_id: str, *kinds: type[Exception]) -> None:
        for kind in kinds:
            if (reason := self._failure_path(digest, request_id, kind)).exists():
                raise kind(reason.read_text())

    def find(self, digest: str) -> Path:
        if (arrays := self._path(digest, "arrays")).exists():
            return arrays
        raise JournalError(f"{self._folder} no longer has the medium {digest}: raise --record-max-bytes")

    def fetch(self, digest: str) -> Arrays:
        return StoredArrays(self.find(digest))

    def _path(self, digest: str, suffix: str) -> Path:
        return self._folder / f"{digest}-{self._fingerprint}.{suffix}"

    def _failure_path(self, digest: str, request_id: str, kind: type[Exception]) -> Path:
        return self._path(digest, f"{blake2b(request_id.encode(), digest_size=8).hexdigest()}.{kind.__name__}")

    def _keep(self, path: Path, file: IO[bytes]) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if not path.exists():
                with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                    shutil.copyfileobj(file, draft)
                Path(draft.name).replace(path)
            os.utime(path)
            self._delete_oldest()
        except OSError as error:
            log.error("could not record a medium", error=error.strerror)

    def _delete_oldest(self) -> None:
        found, room_bytes = [], self._most_bytes
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # Other threads tidy the same files.
                found.append((path, path.stat()))
        for path, status in sorted(found, key=lambda pair: -pair[1].st_mtime_ns):
            room_bytes -= max(status.st_size, _LEAST_FILE_BYTES)
            if room_bytes < 0:
                path.unlink(missing_ok=True)
