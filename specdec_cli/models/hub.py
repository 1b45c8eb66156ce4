"""Talks to the Hugging Face Hub, silently, and turns its failures into short messages."""

import logging
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from specdec_cli.errors import SpecdecError
from specdec_cli.models.cached import UNFINISHED_SUFFIX, Listing, format_size, hub_cache, hub_folder
from specdec_cli.models.resuming import bytes_kept, fill_blob, resumable_blob
from specdec_cli.reporting import Advance, Reporter
from specdec_cli.system.storage import atomic_path

_LISTING_TIMEOUT_SECONDS = 10
_MOVE_CACHE = "or point HF_HUB_CACHE at another folder"

logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)


def list_repo(repo: str) -> Listing:
    with _explained(repo):
        info = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS)
    return Listing(repo, str(info.sha), [file.rfilename for file in info.siblings or []])


def download(listing: Listing, filenames: Sequence[str], reporter: Reporter) -> None:
    """Put the files in `listing.snapshot`. Each appears there only once it is whole."""
    repo = listing.repo
    with _explained(repo):
        missing = [name for name in filenames if not (listing.snapshot / name).exists()]
        if not missing:
            return
        plans = [hf_hub_download(repo, name, revision=listing.commit, dry_run=True) for name in missing]
        sizes = {plan.filename: plan.file_size or 0 for plan in plans if plan.will_download}
        blobs = {name: blob for name in sizes if (blob := resumable_blob(listing, name, sizes[name]))}
        kept = sum(map(bytes_kept, blobs.values()))
        size = sum(sizes.values()) - kept
        _remove_abandoned_downloads(repo)
        _require_space(repo, size)
        what = missing[0] if len(missing) == 1 else f"{len(missing)} files"
        reporter.notice(f"Downloading {what} from {repo} ({format_size(size)}{' still to come' * bool(kept)})")
        with reporter.task(f"Downloading {repo.split('/')[1]}", size) as advance:
            for name in missing:
                if name in blobs:
                    fill_blob(listing, name, sizes[name], blobs[name], _forwarding_bar(advance))
                hf_hub_download(repo, name, revision=listing.commit, tqdm_class=_forwarding_bar(advance))
        # Asking by commit keeps the shards consistent but sets no ref, and other tools find a snapshot by its ref.
        with atomic_path(hub_folder(repo) / "refs" / "main") as ref:
            ref.write_text(listing.commit)


def _require_space(repo: str, size: int) -> None:
    hub_cache().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(hub_cache()).free
    if free < size:
        raise SpecdecError(
            f"{repo} needs {format_size(size)}, but {hub_cache()} has {format_size(free)} free. "
            f"Free some space, {_MOVE_CACHE}."
        )


def _remove_abandoned_downloads(repo: str) -> None:
    """A killed download of a small file leaves a part that nothing resumes. A live one holds its blob's lock."""
    folder = hub_folder(repo)
    for partial in folder.glob("blobs/*.incomplete"):
        if partial.name.endswith(UNFINISHED_SUFFIX):
            continue
        lock = hub_cache() / ".locks" / folder.name / f"{partial.name.split('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, blocking=False):
            partial.unlink()


def _forwarding_bar(advance: Advance) -> type[tqdm]:
    class ForwardingBar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float = 1) -> None:
            advance(n)

        # Without these two, a Xet download opens a second bar for network bytes, and counts everything twice.
        def update_transfer(self, n: float) -> None:
            pass

        def set_transfer_postfix_str(self, text: str, refresh: bool) -> None:
            pass

    return ForwardingBar


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (OSError, RuntimeError, ValueError, httpx.HTTPError, httpx.InvalidURL, errors.XetDownloadError) as error:
        raise SpecdecError(_explain(repo, error)) from error


def _explain(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then set HF_TOKEN to your token."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{repo} is neither a file nor a public Hugging Face repo. "
                "Check the name, or set HF_TOKEN if the repo is private."
            )
        case errors.OfflineModeIsEnabled():
            return f"That model of {repo} is not cached, and HF_HUB_OFFLINE is set. Unset it, or give a GGUF path."
        case errors.HfHubHTTPError():
            return (
                f"{constants.ENDPOINT} answered HTTP {error.response.status_code} for {repo}. "
                "Check the name and HF_TOKEN, or try again later."
            )
        case httpx.TransportError():
            return (
                f"Could not reach {constants.ENDPOINT} to download {repo} ({reason}). "
                "Check the network, or give a GGUF path."
            )
        case OSError(strerror=str(cause)):
            return f"Could not save {repo} in {hub_cache()} ({cause}). Make room or fix its permissions, {_MOVE_CACHE}."
    return f"Could not download {repo} ({reason}). Check the network and the free disk space, then try again."
