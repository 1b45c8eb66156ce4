"""Gets a model that is not cached: downloads its GGUF, or downloads its safetensors and converts them once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from specdec_cli.errors import SpecdecError, UsageError
from specdec_cli.llama.gguf.quantize import quantize
from specdec_cli.models import cached, hub
from specdec_cli.models.cached import CONVERTED_QUANTS, Listing
from specdec_cli.models.checkpoint import OPTIONAL_FILES, REQUIRED_FILES, Checkpoint, Unconvertible, read_checkpoint
from specdec_cli.models.convert import weight_count, write_gguf
from specdec_cli.models.reference import HubReference
from specdec_cli.models.selection import choose_model, models_among
from specdec_cli.reporting import Reporter
from specdec_cli.system.storage import atomic_path, cache_folder, drop_cached_pages

_WEIGHT_FILE = re.compile(r"model(?:-\d+-of-\d+)?\.safetensors")
# The types that llama.cpp's quantiser makes from F16. The sizes are rough, and only scale the progress bar.
_BYTES_PER_WEIGHT = {"Q4_K_M": 0.62, "Q4_0": 0.58}


def fetch_model(reference: HubReference, reporter: Reporter, threads: int) -> Path:
    listing = _fully_cached_checkpoint(reference.repo) or hub.list_repo(reference.repo)
    cached.save_listing(listing)
    if models := models_among(listing.files, reference.selector):
        files = choose_model(models, reference).files
        hub.download(listing, files, reporter)
        return listing.snapshot / files[0]
    try:
        return _convert_once(listing, cached.converted_quant(reference), reporter, threads)
    except Unconvertible as reason:
        raise SpecdecError(
            f"{reference.repo} has no GGUF model and cannot be converted: {reason}. "
            "Name a GGUF repo of this model instead."
        ) from reason
    except OSError as error:
        raise SpecdecError(
            f"Could not convert {reference.repo} into {cache_folder()} ({error.strerror or 'the disk is full'}). "
            "Make room or fix its permissions, or point XDG_CACHE_HOME at another folder."
        ) from error


def _weight_files(listing: Listing) -> list[str]:
    return [name for name in listing.files if _WEIGHT_FILE.fullmatch(name)]


def _json_files(listing: Listing) -> list[str]:
    return [name for name in listing.files if name in REQUIRED_FILES + OPTIONAL_FILES]


def _fully_cached_checkpoint(repo: str) -> Listing | None:
    """A second quant of a converted model needs no network."""
    listing = cached.saved_listing(repo)
    if listing is None or models_among(listing.files) or not _weight_files(listing):
        return None
    files = _weight_files(listing) + _json_files(listing)
    return listing if all(cached.is_readable(listing.snapshot / name) for name in files) else None


def _convert_once(listing: Listing, quant: str, reporter: Reporter, threads: int) -> Path:
    if not _weight_files(listing):
        raise Unconvertible("it has no model.safetensors")
    if absent := [name for name in REQUIRED_FILES if name not in listing.files]:
        raise Unconvertible(f"it has no {absent[0]}")
    hub.download(listing, _json_files(listing), Reporter())  # A few megabytes, and not worth a line.
    checkpoint = read_checkpoint(listing.snapshot)
    if quant not in CONVERTED_QUANTS:
        raise UsageError(f"{listing.repo} can be converted to {', '.join(CONVERTED_QUANTS)}, but not to {quant}.")
    destination = cached.converted_path(listing.repo, quant)
    with _sole_converter(listing.repo, reporter):
        if not destination.exists():
            cached.conversion_mark(listing.repo).touch()
            hub.download(listing, _weight_files(listing), reporter)
            reporter.notice(f"Converting {listing.repo} to {quant} (only this once)")
            with atomic_path(destination) as partial:
                _convert(listing, checkpoint, quant, partial, reporter, threads)
            drop_cached_pages(destination)
    return destination


@contextmanager
def _sole_converter(repo: str, reporter: Reporter) -> Iterator[None]:
    """The lock dies with its process, so whoever holds it knows that any partial model is abandoned."""
    folder = cached.own_folder(repo)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "convert.lock")
    try:
        holding = lock.acquire(blocking=False)
    except Timeout:
        reporter.notice(f"Waiting for another run that is converting {repo}")
        holding = lock.acquire()
    with holding:
        for partial in folder.glob("*.gguf.*.partial"):
            with suppress(OSError):
                partial.unlink()
        yield


def _convert(
    listing: Listing, checkpoint: Checkpoint, quant: str, destination: Path, reporter: Reporter, threads: int
) -> None:
    name = listing.repo.split("/")[1]
    weights = weight_count(checkpoint)

    def write(written_quant: str, path: Path) -> None:
        with reporter.task(f"Converting {name}", weights) as advance:
            weight_files = [listing.snapshot / file for file in _weight_files(listing)]
            write_gguf(checkpoint, weight_files, name, written_quant, path, advance)

    if quant not in _BYTES_PER_WEIGHT:
        write(quant, destination)
        return
    float_model = destination.with_suffix(".f16.partial")
    try:
        write("F16", float_model)
        with reporter.task(f"Quantising {name}", weights * _BYTES_PER_WEIGHT[quant]) as advance:
            quantize(float_model, destination, quant, threads, advance)
    finally:
        float_model.unlink(missing_ok=True)
