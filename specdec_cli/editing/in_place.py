"""Replaces a file, so that neither its old bytes nor anyone else's change can be lost."""

import os
import shutil
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from specdec_cli.errors import SpecdecError


def replace_file(path: Path, old: bytes, new: bytes) -> Path:
    """Through a symbolic link. Returns the backup. A failure leaves no file behind."""
    path, made = path.resolve(), list[Path]()
    try:
        _refuse_if_changed(path, old)
        _write_like(partial := path.with_name(f".specdec-{os.urandom(4).hex()}"), path, new, made)
        os.utime(partial)
        for number in count():
            with suppress(FileExistsError):
                backup = path.with_name(f"{path.name}.orig{f'.{number}' if number else ''}")
                _write_like(backup, path, old, made)
                break
        _refuse_if_changed(path, old)  # Last of all, since writing to a disk takes time.
        partial.replace(path)
    except OSError as error:
        raise SpecdecError(
            f"{path} could not be replaced ({error.strerror}), and was left as it is. Drop --in-place to print it."
        ) from None
    finally:
        if made and made[0].exists():  # Otherwise it has taken the file's place, and the backup must stay.
            for leftover in made:
                leftover.unlink()
    return backup


def _refuse_if_changed(path: Path, old: bytes) -> None:
    if not path.is_file() or path.read_bytes() != old:
        raise SpecdecError(f"{path} changed while the model was writing, so it was left as it is. Run the edit again.")


def _write_like(path: Path, original: Path, data: bytes, made: list[Path]) -> None:
    """It is private until it has the original's owner, mode and access lists."""
    path.touch(mode=0o600, exist_ok=False)
    made.append(path)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if sys.platform != "win32":
        for owner, group in ((-1, original.stat().st_gid), (original.stat().st_uid, -1)):
            with suppress(OSError):  # A member may keep the group, where only root may keep the owner.
                os.chown(path, owner, group)
    shutil.copystat(original, path)
