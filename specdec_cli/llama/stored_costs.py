"""Keeps what the probe found, and what live passes have taught since. A file that cannot be used costs a new probe."""

import json
import math
from contextlib import suppress
from pathlib import Path

from specdec_cli.decoding.costs import MOST_GROWTH, PROMPT_SHARE_RANGE, CostTable
from specdec_cli.decoding.model import MAX_WIDTH
from specdec_cli.llama.probe import Calibration
from specdec_cli.storage import atomic_path, cache_folder

_FLAGS = ("bit_exact", "by_head", "covered")


def costs_path(fingerprint: str, role: str) -> Path:
    return cache_folder() / "costs" / f"{fingerprint}-{role}.json"


def has_run_before(fingerprint: str, with_head: bool) -> bool:
    pattern = costs_path(fingerprint, "head" if with_head else "*")
    return any(pattern.parent.glob(pattern.name))


def load_fallback(fingerprint: str) -> str | None:
    """Why the model's rehearsal failed, if it did."""
    with suppress(OSError):
        return _fallback_path(fingerprint).read_text(errors="replace")
    return None


def save_fallback(fingerprint: str, reason: str) -> None:
    with suppress(OSError), atomic_path(_fallback_path(fingerprint)) as partial:
        partial.write_text(reason, errors="replace")


def _fallback_path(fingerprint: str) -> Path:
    return cache_folder() / "costs" / f"{fingerprint}.fallback"


def load_calibration(path: Path) -> Calibration | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        base = {int(width): float(seconds) for width, seconds, _ in stored["widths"]}
        for_all, per_doubling = map(float, stored["growth"])
        usable = all(0 < width <= MAX_WIDTH and 0 < seconds < math.inf for width, seconds in base.items())
        share = float(stored["prompt_share"])
        usable &= PROMPT_SHARE_RANGE[0] <= share <= PROMPT_SHARE_RANGE[1]
        if base and usable and max(abs(for_all), abs(per_doubling)) <= max(MOST_GROWTH):
            evidence = {int(width): float(timings) for width, _, timings in stored["widths"]}
            costs = CostTable(base, (for_all, per_doubling), evidence, share)
            return Calibration(costs, **{key: stored[key] is True for key in _FLAGS})
    return None


def save_calibration(path: Path, calibration: Calibration) -> None:
    costs = calibration.costs
    stored = {
        "widths": [(width, seconds, costs.evidence(width)) for width, seconds in costs.base.items()],
        "growth": costs.growth,
        "prompt_share": costs.prompt_share,
        **{key: getattr(calibration, key) for key in _FLAGS},
    }
    with suppress(OSError), atomic_path(path) as partial:
        partial.write_text(json.dumps(stored))
