"""A change as a unified diff that `git apply` takes."""

import difflib
import os
import re
from pathlib import Path

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f\x7f"\\]')


def patch_folder(file: Path) -> Path:
    """Where the patch applies. git follows no link, and refuses a path that leaves the current folder."""
    return Path.cwd() if file.resolve().is_relative_to(Path.cwd()) else file.resolve().parent


def patch(old: bytes, new: bytes, file: Path) -> bytes:
    path = os.fsencode(file.resolve().relative_to(patch_folder(file)).as_posix())
    diff = difflib.diff_bytes(difflib.unified_diff, _lines(old), _lines(new), _name(b"a/" + path), _name(b"b/" + path))
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in diff)


def _lines(data: bytes) -> list[bytes]:
    return re.findall(b"[^\n]*\n|[^\n]+", data)


def _name(path: bytes) -> bytes:
    if _NEEDS_QUOTES.search(path):
        return b'"%s"' % _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % match[0][0], path)
    return path + b"\t" * (b" " in path)
