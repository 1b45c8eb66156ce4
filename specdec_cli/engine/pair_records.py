"""Hands each run the record of its pair of models: from the last run in this process, or else from disk."""

from specdec_cli.drafting.chances import FIRST_RECORD, Chances
from specdec_cli.drafting.track_record import TrackRecord, load_record, record_path, save_record

Pair = tuple[str, str, bool]  # Both models' fingerprints, and whether the text is sampled.


class PairRecords:
    def __init__(self) -> None:
        self._latest: dict[Pair, Chances] = {}

    def get(self, pair: Pair) -> TrackRecord:
        chances = self._latest.get(pair)
        return chances.updated_record() if chances else load_record(record_path(*pair), FIRST_RECORD)

    def follow(self, pair: Pair, chances: Chances) -> None:
        self._latest[pair] = chances

    def save(self) -> None:
        for pair, chances in self._latest.items():
            save_record(record_path(*pair), chances.updated_record())
