"""From what the user typed after -m to a GGUF on disk."""

import os
import re
import stat
from pathlib import Path

from specdec_cli.errors import SpecdecError
from specdec_cli.models.reference import HubReference, is_name_and_tag, parse_reference
from specdec_cli.reporting import Reporter

_SUGGESTED_AT_MOST = 3
_REPO_FILE = re.compile(r"(?:\w(?:[\w.-]*\w)?/){2,}\w[\w.+ -]*\.gguf", re.ASCII | re.IGNORECASE)


def resolve_model(reference: str, reporter: Reporter, threads: int) -> Path:
    """Download and convert if need be. For a split model, the path is that of the first shard."""
    parsed = parse_reference(reference)
    if isinstance(parsed, Path):
        return (not os.path.lexists(parsed) and find_stored(reference, reporter)) or _existing_file(parsed, reference)

    # Imported late: a local file needs neither, and a cached model must not pay for the Hub client or the converter.
    from specdec_cli.models.cached import find_cached

    if path := find_cached(parsed) or find_stored(reference, reporter):
        return path

    from specdec_cli.models.fetch import fetch_model

    return fetch_model(parsed, reporter, threads)


def find_stored(reference: str, reporter: Reporter) -> Path | None:
    """By a name that `specdec models list` shows, by Ollama's without its tag, or as owner/repo/file.gguf."""
    from specdec_cli.models.cached import find_cached
    from specdec_cli.models.stores import other_tools_models

    wanted = (reference.lower(), f"{reference.lower()}:latest")
    found = (model for model in other_tools_models() if model.name.lower() in wanted and model.files[0].exists())
    if model := next(found, None):
        if reference.lower().endswith(".gguf"):  # It could have been meant as a path.
            reporter.notice(f"There is no {reference} here, so {model.place}'s is used: {model.files[0]}")
        return model.files[0]
    hub = parse_reference(f"hf.co/{reference}") if _REPO_FILE.fullmatch(reference) else None
    return find_cached(hub) if isinstance(hub, HubReference) else None


def _existing_file(path: Path, reference: str) -> Path:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        if is_name_and_tag(reference):
            raise SpecdecError(f"There is no file or Ollama model {reference}. See `specdec models list`.") from None
        other = "name a model from `specdec models list`, or one on Hugging Face as owner/repo:quant"
        if _REPO_FILE.fullmatch(reference) and not path.parents[1].is_dir():
            other = f"download it from Hugging Face by writing hf.co/{reference}"
        raise SpecdecError(f"There is no file {path}. Check the path, or {other}") from None
    except OSError as error:
        raise SpecdecError(f"Cannot open {path} ({error.strerror}). Check the path and its permissions.") from None
    if stat.S_ISDIR(mode):
        raise SpecdecError(f"{path} is a folder. {_folder_advice(path)}")
    if not stat.S_ISREG(mode):
        raise SpecdecError(f"{path} is not a regular file. Save the model to a GGUF file, and give that path.")
    return path


def _folder_advice(folder: Path) -> str:
    if models := sorted(folder.glob("*.[gG][gG][uU][fF]")):
        return f"Name a GGUF file in it, such as {' or '.join(map(str, models[:_SUGGESTED_AT_MOST]))}."
    return "Name a GGUF file, or a Hugging Face model as owner/repo:quant."
