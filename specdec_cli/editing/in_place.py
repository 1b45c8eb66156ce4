"""Replaces a file, so that neither its old bytes nor anyone else's change can be lost."""

import shutil
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from specdec_cli.errors import SpecdecError
from specdec_cli.system.storage import atomic_path


def replace_file(path: Path, old: bytes, new: bytes) -> Path:
    """Through a symbolic link. Returns the backup."""
    path = path.resolve()
    with atomic_path(path) as partial:
        _write_like(partial, path, new)
        if path.read_bytes() != old:
            raise SpecdecError(
                f"{path} changed while the model was writing, so it was left as it is. Run the edit again."
            )
        for number in count():
            with suppress(FileExistsError):
                _write_like(backup := path.with_name(f"{path.name}.orig{f'.{number}' if number else ''}"), path, old)
                break
    return backup


def _write_like(path: Path, original: Path, data: bytes) -> None:
    """It is private until it has the original's owner and mode."""
    path.touch(mode=0o600, exist_ok=False)
    path.write_bytes(data)
    if sys.platform != "win32":
        with suppress(PermissionError):
            shutil.chown(path, original.stat().st_uid, original.stat().st_gid)
    shutil.copymode(original, path)
