"""Keeps what the probe found, and what live passes have taught since. A file that cannot be used costs a new probe."""

import json
import math
from contextlib import suppress
from pathlib import Path

from specdec_cli.decoding.costs import MOST_GROWTH, PROMPT_SHARE_RANGE, CostTable
from specdec_cli.decoding.model import MAX_WIDTH
from specdec_cli.llama.probe import Kernels
from specdec_cli.storage import atomic_path, cache_folder

_FLAGS = ("bit_exact", "streamed", "paired", "by_head")


def costs_path(fingerprint: str, role: str) -> Path:
    return cache_folder() / "costs" / f"{fingerprint}-{role}.json"


def has_run_before(fingerprint: str, with_head: bool) -> bool:
    pattern = costs_path(fingerprint, "head" if with_head else "*")
    return any(pattern.parent.glob(pattern.name))


def load_kernels(path: Path) -> Kernels | None:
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
            return Kernels(costs, tuple(stored["row_kernel_widths"]), **{key: stored[key] is True for key in _FLAGS})
    return None


def save_kernels(path: Path, kernels: Kernels) -> None:
    costs = kernels.costs
    stored = {
        "widths": [(width, seconds, costs.evidence(width)) for width, seconds in costs.base.items()],
        "growth": costs.growth,
        "prompt_share": costs.prompt_share,
        "row_kernel_widths": kernels.row_kernel_widths,
        **{key: getattr(kernels, key) for key in _FLAGS},
    }
    with suppress(OSError), atomic_path(path) as partial:
        partial.write_text(json.dumps(stored))
