"""Finds what earlier runs left on disk. Every start comes through here, so it imports nothing heavy."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from huggingface_hub import constants

from specdec_cli.errors import UsageError
from specdec_cli.models.reference import HubReference
from specdec_cli.models.selection import choose_model, matching_models, models_among
from specdec_cli.system.storage import atomic_path, cache_folder

CONVERTED_QUANTS = ("Q8_0", "F16", "Q4_K_M", "Q4_0")  # The first is the default.
UNFINISHED_SUFFIX = ".specdec.incomplete"  # Of a blob whose download a later run can resume.


@dataclass(frozen=True)
class Listing:
    """All the files of a repo at one commit."""

    repo: str
    commit: str
    files: list[str]

    @property
    def snapshot(self) -> Path:
        return hub_folder(self.repo) / "snapshots" / self.commit


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE)


def hub_folder(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


def own_folder(repo: str) -> Path:
    return cache_folder() / "models" / repo.replace("/", "--")


def converted_quant(reference: HubReference) -> str:
    return (reference.selector or CONVERTED_QUANTS[0]).upper()


def converted_path(repo: str, quant: str) -> Path:
    return own_folder(repo) / f"{repo.split('/')[1]}-{quant}.gguf"


def conversion_mark(repo: str) -> Path:
    """It exists once specdec has set out to convert the repo, and outlives the converted models."""
    return own_folder(repo) / "converted"


def save_listing(listing: Listing) -> None:
    """Losing it costs at most a request, so an unwritable cache folder is no error."""
    with suppress(OSError), atomic_path(own_folder(listing.repo) / "listing.json") as path:
        path.write_text(json.dumps(asdict(listing)))


def saved_listing(repo: str) -> Listing | None:
    try:
        return Listing(**json.loads((own_folder(repo) / "listing.json").read_bytes()))
    except OSError, TypeError, ValueError:
        return None


def find_cached(reference: HubReference) -> Path | None:
    quant = converted_quant(reference)
    if quant in CONVERTED_QUANTS and is_readable(path := converted_path(reference.repo, quant)):
        return path
    listing = saved_listing(reference.repo)
    for snapshot in snapshots_newest_first(reference.repo):
        files = _chosen_files(reference, snapshot, listing)
        if files and all(is_readable(snapshot / name) for name in files):
            return snapshot / files[0]
    return None


def format_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK)  # False, too, for a link whose blob is gone.


def snapshots_newest_first(repo: str) -> list[Path]:
    """Not only main's: fetching one quant after the repo changed must not cost the others a new download."""
    try:
        return sorted((hub_folder(repo) / "snapshots").iterdir(), key=os.path.getmtime, reverse=True)
    except OSError:
        return []


def _chosen_files(reference: HubReference, snapshot: Path, listing: Listing | None) -> tuple[str, ...]:
    present = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    if listing is None:
        # Another tool fetched these. A lone file need not be the repo's only model, so it must match by name.
        matches = matching_models(models_among(present, reference.selector), reference.selector)
        return matches[0].files if len(matches) == 1 else ()
    try:
        return choose_model(models_among([*listing.files, *present], reference.selector), reference).files
    except UsageError:
        return ()  # The repo may have changed since, so the Hub gets the last word.
