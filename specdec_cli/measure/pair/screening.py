"""Judges candidate drafts by their headers alone."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from specdec_cli.drafting.kinds import why_unfit_to_draft
from specdec_cli.errors import SpecdecError
from specdec_cli.llama.gguf.header import Header
from specdec_cli.llama.gguf.heads import is_head_only
from specdec_cli.measure.pair.discovery import Found

LARGEST_FOUND_SHARE = 0.6  # Of the target's size. A larger model is tried only when it is named.
MAX_THREADS = 8


@dataclass
class Candidate:
    """The field names are those of `--json`."""

    draft: str
    name: str
    compatible: bool = False
    verdict: str = "incompatible"
    reason: str = ""
    size_ratio: float | None = None
    agreement: float | None = None
    step_seconds: float | None = None
    predicted_speedup: float | None = None
    lookup_speedup: float | None = None


class Screened(NamedTuple):
    candidate: Candidate
    header: Header | None = None  # Only if the candidate is worth a trial.


def screen_all(target: Header, found: Sequence[Found], threads: int) -> list[Screened]:
    """ggml takes tens of milliseconds over each header's vocabulary, and lets other threads run meanwhile."""
    with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
        results = list(pool.map(partial(_screen, target), found))
    # Threads share llama.cpp's log, so a file that could not be read is tried again alone, for its own reason.
    return [
        _screen(target, model) if result.candidate.size_ratio is None else result
        for model, result in zip(found, results, strict=True)
    ]


def _screen(target: Header, found: Found) -> Screened:
    candidate = Candidate(str(found.path), found.name)
    try:
        header = Header(found.path)
        candidate.size_ratio = header.weight_bytes / target.weight_bytes
    except SpecdecError as error:
        candidate.reason = str(error).replace(f"{found.path} is ", "it is ").rstrip(".")
        return Screened(candidate)
    too_large = not found.named and candidate.size_ratio > LARGEST_FOUND_SHARE
    if reason := why_unfit_to_draft(target, header):
        candidate.reason = reason
        return Screened(candidate)
    candidate.compatible, candidate.verdict = True, "not measured"
    if is_head_only(header):
        candidate.reason = "it is an MTP head that fits the target: time it with specdec bench -md"
    elif too_large:
        candidate.verdict = "too large"
        candidate.reason = (
            f"at {candidate.size_ratio:.0%} of the target's size it is unlikely to pay. Name it to try it"
        )
    return Screened(candidate, None if candidate.reason else header)
