"""The files of `--cache`: a model's state after the beginning of a prompt.

A file is llama.cpp's state, then the tokens, their count and a checksum. The checksum starts from the model's
fingerprint, so a file made by another model, build or machine fails it as a damaged one does.
"""

import hashlib
import os
import re
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from specdec_cli.system.storage import atomic_path, cache_folder, make_private_folder

_COUNT = _CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 20
_MAX_TOKENS = 2**24
_ABANDONED_SECONDS = 3600  # A partial file this old has lost its writer.


class Entry(NamedTuple):
    path: Path
    tokens: Sequence[int]  # Empty if the file is too damaged to tell.
    size: int
    last_used: float

    @property
    def model(self) -> str:
        return self.path.name.rsplit("-", 2)[0]


def prompt_folder() -> Path:
    return cache_folder() / "prompts"


def list_entries(pattern: str = "*.kv*") -> list[Entry]:
    """Most recently used first, with any that a killed run left unfinished."""
    entries = []
    for path in prompt_folder().glob(pattern):
        with suppress(OSError):  # Another process may delete it at any moment.
            if path.is_file():
                status = path.stat()
                entries.append(Entry(path, _read_tokens(path, status.st_size), status.st_size, status.st_mtime))
    return sorted(entries, key=lambda entry: -entry.last_used)


def clear() -> list[Entry]:
    entries = list_entries()
    for entry in entries:
        entry.path.unlink(missing_ok=True)
    return entries


class PromptCache:
    """One model's entries. No failure here stops a run: it is a miss, or a notice."""

    def __init__(
        self, model: Path, fingerprint: str, max_bytes: int, notice: Callable[[str], None], is_draft: bool = False
    ) -> None:
        self._is_draft = is_draft
        self._prefix = f"{re.sub(r'[^A-Za-z0-9._-]', '_', model.stem)[:60]}-{fingerprint}"
        self._first_checksum = zlib.crc32(fingerprint.encode())
        self._max_bytes = max_bytes
        self._notice = notice

    def entries(self) -> list[Entry]:
        return [entry for entry in list_entries(f"{self._prefix}-*.kv") if entry.tokens]

    def is_whole(self, entry: Entry) -> bool:
        """Counts as a use. A damaged file is deleted, so that the next state can take its place."""
        with suppress(OSError), entry.path.open("rb") as file:
            if self._checksum(file, entry.size - _CHECKSUM.size) == file.read():
                with suppress(OSError):
                    os.utime(entry.path)
                return True
            entry.path.unlink()
        return False

    def store(self, tokens: Sequence[int], size: int, write: Callable[[Path], None], covers_beginnings: bool) -> None:
        spelled = array("i", tokens)
        size += 4 * len(tokens)
        if self._is_draft:  # It must not push out the target's state, which has just been used.
            others = (entry.size for entry in list_entries() if not entry.path.name.startswith(self._prefix))
            if size + next(others, 0) > self._max_bytes:
                return
        if size > self._max_bytes:
            self._notice(f"The prompt was not cached: its state takes {size / 1e9:.2f} GB. Raise --cache-size.")
            return
        destination = prompt_folder() / f"{self._prefix}-{hashlib.sha256(spelled).hexdigest()[:16]}.kv"
        try:
            make_private_folder(prompt_folder())
            with atomic_path(destination) as path:
                path.touch(mode=0o600)
                write(path)
                with path.open("ab+") as file:
                    file.write(spelled.tobytes() + _COUNT.pack(len(tokens)))
                    file.write(self._checksum(file, file.tell()))
            for entry in self.entries() if covers_beginnings else ():
                if entry.path != destination and entry.tokens == spelled[: len(entry.tokens)]:
                    entry.path.unlink(missing_ok=True)
            self._evict()
        except OSError as error:
            self._notice(f"The prompt was not cached in {prompt_folder()} ({error.strerror}). Check its free space.")

    def _checksum(self, file: BinaryIO, size: int) -> bytes:
        file.seek(0)
        checksum = self._first_checksum
        for start in range(0, size, _CHUNK_BYTES):
            checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, size - start)), checksum)
        return _CHECKSUM.pack(checksum)

    def _evict(self) -> None:
        total = 0
        for entry in list_entries():
            total += entry.size
            is_partial = entry.path.suffix != ".kv"
            if time.time() - entry.last_used > _ABANDONED_SECONDS if is_partial else total > self._max_bytes:
                entry.path.unlink(missing_ok=True)
                total -= entry.size


def _read_tokens(path: Path, size: int) -> Sequence[int]:
    end = size - _COUNT.size - _CHECKSUM.size
    if end < 0:
        return ()
    with path.open("rb") as file:
        file.seek(end)
        count = int.from_bytes(file.read(_COUNT.size), "little")
        if count > min(_MAX_TOKENS, end // 4):
            return ()
        file.seek(end - 4 * count)
        data = file.read(4 * count)
    return array("i", data) if len(data) == 4 * count else ()
