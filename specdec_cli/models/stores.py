"""The GGUFs that specdec and other tools keep on this machine, each under a name that -m takes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from specdec_cli.models import cached
from specdec_cli.models.selection import models_among, quant_in, shortest_selector
from specdec_cli.system.storage import cache_folder

HUB, CONVERTED = "Hugging Face", "specdec"
SAFETENSORS = "safetensors"  # In place of a quant, it names the weights that a model was converted from.

_OLLAMA_LAYERS = {"application/vnd.ollama.image.model": "", "application/vnd.ollama.image.draft": "-draft"}
_MAX_MANIFEST_BYTES = 1 << 20


class Stored(NamedTuple):
    name: str
    place: str
    files: Sequence[Path]  # The first is the one to load.
    quant: str | None = None

    @property
    def size(self) -> int:
        return sum(Path(path).stat().st_size for path in set(map(os.path.realpath, self.files)))


def stored_models() -> list[Stored]:
    """Those that are whole. Where two stores have one name, the first wins."""
    found = [*_converted(), *_in_hub_cache(), *other_tools_models()]
    by_name = {model.name: model for model in reversed(found) if all(map(cached.is_readable, model.files))}
    return sorted(by_name.values(), key=lambda model: (model.place, model.name.lower()))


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


def converted_sources() -> list[Stored]:
    """Safetensors that specdec downloaded to convert. A model that has been converted no longer needs them."""
    listings = filter(None, (cached.saved_listing(_repo(folder.name)) for folder in cache_folder().glob("models/*--*")))
    sources = {one.repo: sorted(cached.hub_folder(one.repo).glob("snapshots/*/model*.safetensors")) for one in listings}
    found = (
        Stored(f"{repo}:{SAFETENSORS}", HUB, list(filter(cached.is_readable, files))) for repo, files in sources.items()
    )
    return [source for source in found if source.files]


def files_in(folder: Path) -> Iterator[Path]:
    """Through linked folders too, each once. One that cannot be read is passed over."""
    seen = {os.path.realpath(folder)}
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = {os.path.realpath(Path(parent, name)): name for name in sorted(subfolders)}
        subfolders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        yield from (Path(parent, name) for name in sorted(names))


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
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            if manifest.is_file() and manifest.stat().st_size < _MAX_MANIFEST_BYTES:
                name = manifest.parent.relative_to(store / "manifests").as_posix()
                name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
                for layer in json.loads(manifest.read_bytes())["layers"]:
                    if (suffix := _OLLAMA_LAYERS.get(layer["mediaType"])) is not None:
                        blob = store / "blobs" / Path(layer["digest"].replace(":", "-")).name
                        yield Stored(f"{name}:{manifest.name}{suffix}", "Ollama", [blob], quant_in(manifest.name))
