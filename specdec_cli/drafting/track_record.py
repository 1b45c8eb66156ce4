"""How a draft has fared with a target, kept from run to run so that short answers start well. It holds no text."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specdec_cli.system.storage import atomic_path, cache_folder

MOST_SIZE = 20.0  # Of any figure. All are log-odds, or factors on them.


class TrackRecord(NamedTuple):
    weights: dict[str, list[float]]  # Of the regressions that judge the draft's guesses, by name.
    logits: list[float]  # Quantiles of the draft's confidence, so that not even their order tells of a text.
    lost: float  # The log-odds that the draft is of no use.

    def towards(self, other: TrackRecord, share: float) -> TrackRecord:
        def mix(own: list[float], others: list[float]) -> list[float]:
            return [one + share * (another - one) for one, another in zip(own, others, strict=True)]

        weights = {name: mix(own, other.weights[name]) for name, own in self.weights.items()}
        return TrackRecord(weights, mix(self.logits, other.logits), *mix([self.lost], [other.lost]))


def record_path(target_fingerprint: str, draft_fingerprint: str, sampled: bool) -> Path:
    name = f"{target_fingerprint}-{draft_fingerprint}-{'sampled' if sampled else 'greedy'}.json"
    return cache_folder() / "pairs" / name


def load_record(path: Path, first: TrackRecord) -> TrackRecord:
    """`first`, unless the file holds a sound record of the same shape."""
    with suppress(OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        record = first.towards(TrackRecord(**json.loads(path.read_bytes())), 1)
        if (np.abs(np.hstack([*record.weights.values(), record.logits, record.lost])) < MOST_SIZE).all():
            return record
    return first


def save_record(path: Path, record: TrackRecord) -> None:
    with suppress(OSError), atomic_path(path) as partial:
        partial.write_text(json.dumps(record._asdict()))
