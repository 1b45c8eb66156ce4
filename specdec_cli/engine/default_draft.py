"""Finds a draft for a target that was named without one. It never downloads."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from specdec_cli.config.options import Settings
from specdec_cli.drafting.kinds import why_unfit_to_draft
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.heads import why_no_head
from specdec_cli.llama.placement.threads import default_threads
from specdec_cli.models.reference import HubReference
from specdec_cli.models.resolve import resolve_model
from specdec_cli.reporting import Reporter
from specdec_cli.system.storage import cache_folder, read_checked, write_checked

SMALL_DRAFT = HubReference("HuggingFaceTB/SmolLM2-135M-Instruct", "Q8_0")
LEAST_TARGET_BYTES = 900_000_000  # About six times that draft. A smaller target gains too little.


def with_default_draft(settings: Settings, reporter: Reporter) -> Settings:
    """`pair`'s last verdict on the target, or else the small default draft if it is on disk."""
    if not settings.finds_draft or settings.model_draft or settings.no_draft or settings.method != "auto":
        return settings
    target = resolve_model(str(settings.model), reporter, settings.threads or default_threads())
    verdict = read_checked(_verdict_path(target))
    if verdict == b"" or not why_no_head(header := Header(target)):
        return settings
    if verdict and _can_draft(header, Path(draft := os.fsdecode(verdict))):
        return replace(settings, model_draft=draft)
    if header.weight_bytes < LEAST_TARGET_BYTES:
        return settings

    from specdec_cli.models.cached import find_cached

    if path := find_cached(SMALL_DRAFT):
        return replace(settings, model_draft=str(path)) if _can_draft(header, path) else settings
    if reporter.is_heard and read_checked(told := cache_folder() / "verdicts" / "told") is None:
        name = f"{SMALL_DRAFT.repo}:{SMALL_DRAFT.selector}"
        reporter.notice(
            f"A small draft model would make this one faster. To download it (269 MB): specdec models pull {name}"
        )
        write_checked(told, b"")
    return settings


def _can_draft(target: Header, path: Path) -> bool:
    """A file that the user did not name must not stop the run."""
    with suppress(SpecdecError, OSError):
        return path.is_file() and not why_unfit_to_draft(target, Header(path))
    return False


def save_verdict(target: Path, draft: Path | None) -> None:
    write_checked(_verdict_path(target), os.fsencode(draft.absolute()) if draft else b"")


def _verdict_path(target: Path) -> Path:
    status = target.stat()
    key = repr((os.path.realpath(target), status.st_size, status.st_mtime_ns))
    return cache_folder() / "verdicts" / hashlib.sha256(key.encode()).hexdigest()[:16]
