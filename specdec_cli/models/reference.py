"""What the user typed after -m: a file on disk, a Hugging Face model, or a name from another tool's store."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from specdec_cli.errors import UsageError

_NAME = r"\w(?:[\w.-]*\w)?"
_REPO_AND_SELECTOR = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(?::(?P<selector>\w[\w.+/ -]*))?", re.ASCII)
_HUB_PREFIX = re.compile(r"hf://(?:models/)?|(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_HUB_PATH = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})(?:@(?P<at>[^/:]+))?(?:/(?:blob|resolve|tree)/(?P<revision>[^/]+))?"
    r"(?:[:/](?P<selector>\w[\w.+/ -]*?)(?:(?:-\d{5}-of-\d{5})?\.gguf)?)?/?",
    re.ASCII | re.IGNORECASE,
)
_NAME_AND_TAG = re.compile(r"\w[\w.-]+:\w[\w.-]*", re.ASCII)
_MODEL_FILE_SUFFIX = re.compile(r"\.(?:gguf|ggml|bin|safetensors)\s*(?::|$)", re.IGNORECASE)


@dataclass(frozen=True)
class HubReference:
    repo: str
    selector: str | None  # A quant, or a file's name without .gguf.


def parse_reference(reference: str, base: Path = Path()) -> Path | HubReference:
    """Anything that could be a path is one, so that a mistyped path never leaves the machine."""
    path = base / os.path.expanduser(reference)  # noqa: PTH111  Path.expanduser raises on an unknown ~user.
    if (prefix := _HUB_PREFIX.match(reference)) and not os.path.lexists(path):
        return _hub_reference(reference, unquote(re.split("[?#]", reference[prefix.end() :])[0]))
    match = _REPO_AND_SELECTOR.fullmatch(reference)
    if match is None or _MODEL_FILE_SUFFIX.search(reference):
        return path
    # `a/b` is a path when the folder `a` exists. With a quant it is a repo, unless that very file exists.
    if os.path.lexists(path if match["selector"] else path.parent):
        return path
    return HubReference(match["repo"], match["selector"])


def is_name_and_tag(reference: str) -> bool:
    """As Ollama writes them. In a profile, such a name is not a path beside the file."""
    return bool(_NAME_AND_TAG.fullmatch(reference)) and not _MODEL_FILE_SUFFIX.search(reference)


def _hub_reference(reference: str, rest: str) -> HubReference:
    if not (match := _HUB_PATH.fullmatch(rest)):
        raise UsageError(f"{reference} names no model. Write hf.co/owner/repo:quant, or paste the address of a GGUF.")
    if (match["at"] or match["revision"] or "main") != "main":
        raise UsageError(
            f"{reference} names a revision, and only main is fetched. Download that file, and give its path."
        )
    return HubReference(match["repo"], match["selector"])
