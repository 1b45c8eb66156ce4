"""Finds the GGUFs that the user names, or that other tools have left on this machine. It opens none of them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from specdec_cli.errors import SpecdecError
from specdec_cli.models.cached import hub_cache
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter
from specdec_cli.system.storage import cache_folder

_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)", re.IGNORECASE)
_OLLAMA_LAYERS = {"application/vnd.ollama.image.model": "Ollama", "application/vnd.ollama.image.draft": "Ollama draft"}
_MAX_SMALL_FILE = 1 << 20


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
    others = [model for model in met if os.path.realpath(model.path) != os.path.realpath(target)]
    return _distinct([*named, *others]), missing


def installed_models() -> list[Found]:
    home = Path.home()
    folders = [hub_cache(), cache_folder() / "models", platformdirs.user_cache_path("llama.cpp", appauthor=False)]
    folders += [home / ".cache/llama.cpp", home / ".lmstudio/models", home / ".cache/lm-studio/models"]
    folders += map(Path, filter(None, [os.environ.get("LLAMA_CACHE")]))
    with suppress(OSError, ValueError):
        folders.append(Path((home / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip()) / "models")
    stores: list[str | Path] = [
        *filter(None, [os.environ.get("OLLAMA_MODELS")]),
        home / ".ollama/models",
        "/usr/share/ollama/.ollama/models",
    ]
    found = [model for folder in folders for model in models_in(folder)]
    return [*found, *(model for store in stores for model in _ollama_models(Path(store)))]


def models_in(folder: Path) -> list[Found]:
    """Of a model in shards, only the first that is there."""
    models: dict[str, Found] = {}
    for path in _files(folder):
        if path.suffix.lower() == ".gguf":
            models.setdefault(_SHARD_NUMBER.sub("", str(path)), Found(path, path.name))
    return list(models.values())


def _distinct(models: Iterable[Found]) -> list[Found]:
    """The stores link to each other, and to themselves."""
    by_file: dict[str, Found] = {}
    for model in models:
        by_file.setdefault(os.path.realpath(model.path), model)
    return list(by_file.values())


def _files(folder: Path) -> Iterator[Path]:
    """Through linked folders too, each once. One that cannot be read is passed over."""
    seen = {os.path.realpath(folder)}
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = {os.path.realpath(Path(parent, name)): name for name in sorted(subfolders)}
        subfolders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        yield from (Path(parent, name) for name in sorted(names))


def _ollama_models(store: Path) -> Iterator[Found]:
    for manifest in _files(store / "manifests"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            if manifest.is_file() and manifest.stat().st_size < _MAX_SMALL_FILE:
                for layer in json.loads(manifest.read_bytes())["layers"]:
                    if kind := _OLLAMA_LAYERS.get(layer["mediaType"]):
                        blob = store / "blobs" / Path(layer["digest"].replace(":", "-")).name
                        yield Found(blob, f"{manifest.parent.name}:{manifest.name} ({kind})")
