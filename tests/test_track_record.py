"""How a pair has fared is kept between runs, in figures alone."""

import json

import numpy as np
import pytest

from specdec_cli.decoding.tree import Distribution
from specdec_cli.drafting.chances import FIRST_RECORD, Chances, Evidence
from specdec_cli.drafting.track_record import load_record, save_record
from specdec_cli.system.storage import cache_folder
from tests.running import answer, settings_for
from tests.tiny_models import DRAFT_NOISE
from tests.tiny_zoo import engine_for, letters, make_drafting_pay

UNSURE = Evidence(ranked=Distribution(np.array([1, 2]), np.array([0.4, 0.3])))


def test_a_draft_that_was_better_than_it_claimed_starts_the_next_run_with_more_trust(tmp_path):
    chances = Chances()
    for _ in range(200):
        chances.learn(UNSURE, 1)
    save_record(tmp_path / "record.json", chances.updated_record())
    remembered = Chances(load_record(tmp_path / "record.json", FIRST_RECORD))
    assert remembered.guesses(UNSURE)[0].chance > Chances().guesses(UNSURE)[0].chance + 0.1


def test_a_poor_record_fades_while_the_draft_is_idle():
    record = FIRST_RECORD._replace(logits=[-6.0] * len(FIRST_RECORD.logits))
    for _ in range(50):
        record = Chances(record).updated_record()
    assert record.logits == pytest.approx(FIRST_RECORD.logits, abs=0.1)


@pytest.mark.parametrize(
    "change", [{"lost": float("nan")}, {"logits": [1]}, {"weights": {}}, {"lost": "x"}, {"new": 1}]
)
def test_a_damaged_record_is_a_fresh_start(tmp_path, change):
    (path := tmp_path / "record.json").write_text(json.dumps(FIRST_RECORD._asdict() | change))
    assert load_record(path, FIRST_RECORD) is FIRST_RECORD


@pytest.mark.parametrize(("strategy", "records"), [("auto", 1), ("fixed", 0)])
def test_only_auto_keeps_a_record(tiny, tmp_path, monkeypatch, strategy, records):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = settings_for(tiny(), model_draft=tiny(noise=DRAFT_NOISE), strategy=strategy, max_tokens=60)
    with engine_for(settings) as engine:
        make_drafting_pay(engine, monkeypatch)
        answer(engine, settings, letters(30))
    kept = [load_record(path, FIRST_RECORD) for path in cache_folder().glob("pairs/*")]
    assert len(kept) == records and FIRST_RECORD not in kept
