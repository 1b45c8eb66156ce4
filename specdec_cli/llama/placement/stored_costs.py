"""Keeps what the probe found, and what live passes have taught since. A file that cannot be used costs a new probe."""

import json
from collections.abc import Callable
from pathlib import Path

from specdec_cli.decoding.costs import CostTable
from specdec_cli.llama.placement.probe import Calibration
from specdec_cli.system.storage import cache_folder, read_checked, write_checked

_FORMAT = 3  # Part of the name, so that a file in another format is never read.
_FLAGS = ("bit_exact", "by_head", "covered")


class Calibrations:
    """One model's, by its role: from memory, from disk, or from a probe."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._by_role: dict[str, Calibration] = {}

    def get(self, role: str, probe: Callable[[], Calibration]) -> Calibration:
        if role not in self._by_role:
            path = costs_path(self._fingerprint, role)
            if (calibration := load_calibration(path)) is None:
                save_calibration(path, calibration := probe())
            self._by_role[role] = calibration
        return self._by_role[role]

    def save(self) -> None:
        """As live passes have corrected them."""
        for role, calibration in self._by_role.items():
            save_calibration(costs_path(self._fingerprint, role), calibration)


def costs_path(fingerprint: str, role: str) -> Path:
    return cache_folder() / "costs" / f"{fingerprint}-{role}.{_FORMAT}"


def has_run_before(fingerprint: str, with_head: bool) -> bool:
    pattern = costs_path(fingerprint, "head" if with_head else "*")
    return any(pattern.parent.glob(pattern.name))


def load_fallback(fingerprint: str) -> str | None:
    """Why the model's rehearsal failed, if it did."""
    return (read_checked(fallback_path(fingerprint)) or b"").decode() or None


def save_fallback(fingerprint: str, reason: str) -> None:
    write_checked(fallback_path(fingerprint), reason.encode(errors="replace"))


def fallback_path(fingerprint: str) -> Path:
    return cache_folder() / "costs" / f"{fingerprint}.fallback"


def load_calibration(path: Path) -> Calibration | None:
    """The file decides which widths count as exact, so one that was edited is not believed."""
    if (contents := read_checked(path)) is None:
        return None
    stored = json.loads(contents)
    base = {width: seconds for width, seconds, _ in stored["widths"]}
    evidence = {width: timings for width, _, timings in stored["widths"]}
    costs = CostTable(base, tuple(stored["growth"]), evidence, stored["prompt_share"], stored["change"])
    return Calibration(costs, **{key: stored[key] for key in _FLAGS})


def save_calibration(path: Path, calibration: Calibration) -> None:
    costs = calibration.costs
    stored = {
        "widths": [(width, seconds, costs.evidence(width)) for width, seconds in costs.base.items()],
        "growth": costs.growth,
        "change": costs.change,
        "prompt_share": costs.prompt_share,
        **{key: getattr(calibration, key) for key in _FLAGS},
    }
    write_checked(path, json.dumps(stored).encode())
