"""Downloads a large file so that a later run can carry on from where this one stopped.

`hf_hub_download` throws its partial file away. This puts the whole blob where that function looks first.
"""

import hashlib
import os
import re
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from specdec_cli.errors import SpecdecError
from specdec_cli.models.cached import UNFINISHED_SUFFIX, Listing, hub_cache, hub_folder

LEAST_BYTES = 1_000_000_000  # A smaller file is soon fetched again, and the library's own way may be faster.


def resumable_blob(listing: Listing, filename: str, size: int) -> Path | None:
    """None unless the file is large and has a checksum for a name, by which its parts can be trusted to fit."""
    if not LEAST_BYTES <= size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return None
    etag = get_hf_file_metadata(hf_hub_url(listing.repo, filename, revision=listing.commit)).etag or ""
    return hub_folder(listing.repo) / "blobs" / etag if re.fullmatch("[0-9a-f]{64}", etag) else None


def bytes_kept(blob: Path) -> int:
    try:
        return _partial(blob).stat().st_size
    except FileNotFoundError:
        return 0


def fill_blob(listing: Listing, filename: str, size: int, blob: Path, bar: type[tqdm]) -> None:
    partial, url = _partial(blob), hf_hub_url(listing.repo, filename, revision=listing.commit)
    blob.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(hub_cache() / ".locks" / blob.parents[1].name / f"{blob.name}.lock"):  # The library's own.
        if blob.exists() or (listing.snapshot / filename).exists():
            return
        with partial.open("a+b") as file:
            if (kept := file.tell()) < size:
                http_get(url, file, resume_size=kept, headers=build_hf_headers(), expected_size=size, tqdm_class=bar)
            file.seek(0)
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == blob.name
            os.fsync(file.fileno())
        if not is_intact:
            partial.unlink()
            raise SpecdecError(f"{filename} arrived damaged, and was thrown away. Run the command again.")
        partial.replace(blob)


def _partial(blob: Path) -> Path:
    return blob.with_name(blob.name + UNFINISHED_SUFFIX)
