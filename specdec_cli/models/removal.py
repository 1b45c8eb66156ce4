"""Deletes a stored model, where it is ours to delete."""

import os
from pathlib import Path

from specdec_cli.errors import UsageError
from specdec_cli.models.cached import hub_cache
from specdec_cli.models.reference import HubReference, parse_reference
from specdec_cli.models.stores import CONVERTED, HUB, Stored, every_copy, files_in, leftovers


def find_removable(name: str) -> list[Stored]:
    """Every copy under that name: the Hugging Face cache keeps a repo's older revisions too."""
    stored = [*every_copy(), *leftovers()]
    named = [one for one in stored if one.name == name] or _loosely_named(name, stored)
    if ours := [one for one in named if one.place in (CONVERTED, HUB)]:
        return ours
    raise UsageError(f"{named[0].name} belongs to {named[0].place}, so specdec leaves it alone. Remove it there.")


def _loosely_named(name: str, stored: list[Stored]) -> list[Stored]:
    parsed, spellings = parse_reference(name), {name.lower(), f"{name.lower()}:latest"}
    repo = parsed.repo if isinstance(parsed, HubReference) else name.partition(":")[0]
    spellings |= {f"{repo}:{parsed.selector}".lower()} if isinstance(parsed, HubReference) else set()
    named = [one for one in stored if one.name.lower() in spellings]
    if len({one.name for one in named}) == 1:
        return named
    if near := sorted({one.name for one in named or stored if one.name.lower().startswith(f"{repo.lower()}:")}):
        raise UsageError(f"Nothing was deleted. In place of {name}, write {' or '.join(near)}")
    raise UsageError(f"No stored model is named {name}. Give a name as `specdec models list` shows it.")


def remove(model: Stored) -> None:
    """In the Hugging Face cache a file is a link to a blob, which other revisions and other names may share."""
    from huggingface_hub import DeleteCacheStrategy

    if model.place == CONVERTED:
        model.files[0].unlink()
        return
    repo = hub_cache() / model.files[0].relative_to(hub_cache()).parts[0]
    kept = {_blob(path) for path in files_in(repo / "snapshots") if path not in model.files}
    own_blobs = (repo / "blobs").resolve()
    blobs = {repo / "blobs" / blob.name for blob in {*map(_blob, model.files)} - kept if blob.parent == own_blobs}
    # A blob may in turn link to a store that all repos share, and only the Hub's library knows who else needs that.
    nothing = frozenset[Path]()
    DeleteCacheStrategy(0, frozenset(blobs), nothing, nothing, nothing, frozenset(model.files), hub_cache()).execute()
    for blob in blobs:
        blob.unlink(missing_ok=True)  # The library only logs a failure.


def _blob(path: Path) -> Path:
    """One link onward, and no further."""
    target = path.parent / path.readlink() if path.is_symlink() else path
    return Path(os.path.realpath(target.parent), target.name)
