"""Deletes a stored model, where it is ours to delete."""

import os
from pathlib import Path

from specdec_cli.errors import UsageError
from specdec_cli.models.cached import hub_cache
from specdec_cli.models.reference import HubReference, parse_reference
from specdec_cli.models.stores import CONVERTED, HUB, Stored, converted_sources, files_in, stored_models


def find_removable(name: str) -> Stored:
    parsed = parse_reference(name)
    spellings = {name.lower(), f"{name.lower()}:latest"}
    spellings |= {f"{parsed.repo}:{parsed.selector}".lower()} if isinstance(parsed, HubReference) else set()
    model = next((one for one in (*stored_models(), *converted_sources()) if one.name.lower() in spellings), None)
    if model is None:
        raise UsageError(f"No stored model is named {name}. Give a name as `specdec models list` shows it.")
    if model.place not in (CONVERTED, HUB):
        raise UsageError(f"{model.name} belongs to {model.place}, so specdec leaves it alone. Remove it there.")
    return model


def remove(model: Stored) -> None:
    """In the Hugging Face cache a file is a link to a blob, which other revisions and other names may share."""
    if model.place == CONVERTED:
        model.files[0].unlink()
        return
    repo = hub_cache() / model.files[0].relative_to(hub_cache()).parts[0]
    doomed = {(path.name, os.path.realpath(path)) for path in model.files}
    links = {path: os.path.realpath(path) for path in files_in(repo / "snapshots")}
    for path, blob in list(links.items()):
        if (path.name, blob) in doomed:
            path.unlink()
            del links[path]
    for _, blob in doomed:
        if blob not in links.values() and Path(blob).parent == (repo / "blobs").resolve():
            Path(blob).unlink(missing_ok=True)
