"""The user cache folder. Everything in it is written atomically and is safe to delete."""

import errno
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("specdec", appauthor=False)


def make_private_folder(path: Path) -> None:
    """Raises OSError if it belongs to another user."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if sys.platform != "win32" and status.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it belongs to another user", path)
    if status.st_mode & 0o077:
        path.chmod(0o700)


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield a path to write. It becomes `destination` if the block succeeds, and is removed if not."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f"{destination.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)


def write_checked(path: Path, contents: bytes) -> None:
    """Privately, and after a checksum that covers the file's name too. A failure only means a later miss."""
    with suppress(OSError):
        make_private_folder(path.parent)
        with atomic_path(path) as partial:
            partial.touch(mode=0o600)
            partial.write_bytes(_checksum_line(path, contents) + b"\n" + contents)


def read_checked(path: Path) -> bytes | None:
    """None if the file is missing, damaged, edited, or in another user's folder."""
    with suppress(OSError):
        make_private_folder(path.parent)
        checksum, _, contents = path.read_bytes().partition(b"\n")
        if checksum == _checksum_line(path, contents):
            return contents
    return None


def _checksum_line(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).hexdigest().encode()


def drop_cached_pages(path: Path) -> None:
    """Writing leaves a file cached in small pages. A model runs faster once it is read back in huge ones."""
    if sys.platform == "linux":
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
