"""The GGUFs that specdec and other tools keep on this machine, each under a name that -m takes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from specdec_cli.models import cached
from specdec_cli.models.selection import models_among, quant_in, shortest_selector
from specdec_cli.system.storage import cache_folder

HUB, CONVERTED = "Hugging Face", "specdec"
# In place of a quant, these name the weights that a model was converted from, and downloads that stopped part way.
SAFETENSORS, UNFINISHED = "safetensors", "unfinished"

_OLLAMA_LAYERS = {"application/vnd.ollama.image.model": "", "application/vnd.ollama.image.draft": "-draft"}
_MAX_MANIFEST_BYTES = 1 << 20
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


class Stored(NamedTuple):
    name: str
    place: str
    files: Sequence[Path]  # The first is the one to load.
    quant: str | None = None

    @property
    def size(self) -> int:
        return sum(Path(path).stat().st_size for path in set(map(os.path.realpath, self.files)))


def stored_models() -> list[Stored]:
    """Where two stores or revisions have one name, the first wins."""
    by_name = {model.name: model for model in reversed(every_copy())}
    return sorted(by_name.values(), key=lambda model: (model.place, model.name.lower()))


def every_copy() -> list[Stored]:
    return list(filter(_is_whole, [*_converted(), *_in_hub_cache(), *other_tools_models()]))


def other_tools_models() -> Iterator[Stored]:
    home = Path.home()
    llama_cpp = [platformdirs.user_cache_path("llama.cpp", appauthor=False), home / ".cache/llama.cpp"]
    for place, folders in (
        ("llama.cpp", [*_from_variable("LLAMA_CACHE"), *llama_cpp]),
        ("LM Studio", _lm_studio_folders()),
    ):
        for folder in folders:
            for model in models_among(_names_in(folder)):
                yield Stored(model.files[0], place, [folder / name for name in model.files], model.quant)
    for store in [*_from_variable("OLLAMA_MODELS"), home / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]:
        yield from _in_ollama(store)


def leftovers() -> list[Stored]:
    """What specdec downloaded and no model needs. Weights that it never converted are some other tool's."""
    found, broken = [], [model for model in _in_hub_cache() if not _is_whole(model)]
    for folder in sorted(cache_folder().glob("models/*--*")):
        hub = cached.hub_folder(repo := _repo(folder.name))
        is_converted = cached.conversion_mark(repo).exists() or any(folder.glob("*.gguf"))
        shards = [path for model in broken if model.name.startswith(f"{repo}:") for path in model.files]
        for kind, paths in (
            (SAFETENSORS, hub.glob("snapshots/*/model*.safetensors") if is_converted else ()),
            (UNFINISHED, [*hub.glob(f"blobs/*{cached.UNFINISHED_SUFFIX}"), *shards]),
        ):
            if files := sorted(filter(cached.is_readable, paths)):
                found.append(Stored(f"{repo}:{kind}", HUB, files))
    return found


def files_in(folder: Path) -> Iterator[Path]:
    """Through linked folders too, each once. One that cannot be read is passed over."""
    seen = {os.path.realpath(folder)}
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = {os.path.realpath(Path(parent, name)): name for name in sorted(subfolders)}
        subfolders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        yield from (Path(parent, name) for name in sorted(names))


def _is_whole(model: Stored) -> bool:
    return all(map(cached.is_readable, model.files))


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in files_in(folder)]


def _from_variable(name: str) -> list[Path]:
    return [Path(os.environ[name])] if os.environ.get(name) else []


def _repo(folder_name: str) -> str:
    return folder_name.removeprefix("models--").replace("--", "/", 1)


def _converted() -> Iterator[Stored]:
    for path in sorted(cache_folder().glob("models/*--*/*.gguf")):
        quant = path.stem.rpartition("-")[2]
        yield Stored(f"{_repo(path.parent.name)}:{quant}", CONVERTED, [path], quant)


def _in_hub_cache() -> Iterator[Stored]:
    for folder in sorted(cached.hub_cache().glob("models--*--*")):
        repo = _repo(folder.name)
        listing = cached.saved_listing(repo)
        for snapshot in cached.snapshots_newest_first(repo):
            present = _names_in(snapshot)
            rivals = models_among([*present, *(listing.files if listing else ())])
            for model in models_among(present):
                files = [snapshot / name for name in model.files]
                yield Stored(f"{repo}:{shortest_selector(model, rivals)}", HUB, files, model.quant)


def _lm_studio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip()))
    folders: list[Path] = []
    for home in homes:
        with suppress(OSError, ValueError, KeyError, TypeError):
            folders += filter(
                Path.is_absolute, [Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])]
            )
        folders.append(home / "models")
    return folders


def _in_ollama(store: Path) -> Iterator[Stored]:
    for manifest in files_in(store / "manifests"):
        with suppress(*_UNREADABLE):
            if manifest.is_file() and manifest.stat().st_size < _MAX_MANIFEST_BYTES:
                name = manifest.parent.relative_to(store / "manifests").as_posix()
                name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
                contents = json.loads(manifest.read_bytes())
                for layer in contents["layers"]:
                    if (suffix := _OLLAMA_LAYERS.get(layer["mediaType"])) is not None:
                        quant = None if suffix else quant_in(manifest.name) or _ollama_quant(store, contents)
                        yield Stored(f"{name}:{manifest.name}{suffix}", "Ollama", [_ollama_blob(store, layer)], quant)


def _ollama_blob(store: Path, layer: dict[str, Any]) -> Path:
    return store / "blobs" / Path(layer["digest"].replace(":", "-")).name


def _ollama_quant(store: Path, manifest: dict[str, Any]) -> str | None:
    """Most tags do not say it."""
    with suppress(*_UNREADABLE):
        if (config := _ollama_blob(store, manifest["config"])).stat().st_size < _MAX_MANIFEST_BYTES:
            return quant_in(json.loads(config.read_bytes())["file_type"])
    return None
