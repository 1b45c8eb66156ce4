"""Finds the GGUFs that the user names, or that other tools have left on this machine."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specdec_cli.errors import SpecdecError
from specdec_cli.models.resolve import resolve_model
from specdec_cli.models.stores import files_in, stored_models
from specdec_cli.reporting import Reporter

_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)", re.IGNORECASE)
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16


class Found(NamedTuple):
    path: Path
    name: str
    named: str = ""  # As the user wrote it. Empty for a file met in a folder.


def find_candidates(
    names: Sequence[str], target: Path, reporter: Reporter, threads: int
) -> tuple[list[Found], dict[str, str]]:
    """The models behind these files, folders and repos, or else the installed ones; and why a name led to none."""
    named, met, missing = [], [] if names else installed_models(), {}
    for name in names:
        if os.path.isdir(name):  # noqa: PTH112  Path.is_dir raises on a name that is too long.
            met += models_in(Path(name))
            continue
        try:
            path = resolve_model(name, reporter, threads)
            named.append(Found(path, path.name, named=name))
        except SpecdecError as error:
            missing[name] = str(error).rstrip(".")
    own = _identity(target)
    others = [model for model in met if _identity(model.path) != own]
    return _distinct([*named, *others]), missing


def installed_models() -> list[Found]:
    return [Found(model.files[0], model.name) for model in stored_models()]


def models_in(folder: Path) -> list[Found]:
    """Of a model in shards, only the first that is there."""
    models: dict[str, Found] = {}
    for path in files_in(folder):
        if path.suffix.lower() == ".gguf":
            models.setdefault(_SHARD_NUMBER.sub("", str(path)), Found(path, path.name))
    return list(models.values())


def _distinct(models: Iterable[Found]) -> list[Found]:
    """The stores link to each other, and hold copies of the same files."""
    by_content: dict[object, Found] = {}
    for model in models:
        by_content.setdefault(_identity(model.path), model)
    return list(by_content.values())


def _identity(path: Path) -> object:
    """The size and samples of the bytes. Two models of one size differ all through their weights."""
    with suppress(OSError):
        if path.is_file() and not _SHARD_NUMBER.search(path.name):  # A first shard may hold no weights.
            with path.open("rb") as file:
                size, digest = file.seek(0, os.SEEK_END), hashlib.sha256()
                for index in range(_SAMPLES):
                    file.seek(size * index // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
            return size, digest.digest()
    return os.path.realpath(path)
