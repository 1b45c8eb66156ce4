"""Schemas and grammars from the command line: what is printed, and the exit status."""

import json
from pathlib import Path

import pytest

from tests.commands import json_lines, models_fixture, run_fixture  # noqa: F401


@pytest.fixture
def follow(run, models):
    def follow(gbnf, *flags, pair=models.pair):
        Path("g.gbnf").write_text(gbnf)
        return run("generate", *pair, "Hello", "-q", "--grammar-file", "g.gbnf", *flags)

    return follow


def test_an_ambiguous_grammar_gives_the_same_text_with_drafts(follow):
    gbnf = 'root ::= "a" root "b" | "a" root "c"'
    outcomes = [follow(gbnf, "-n", 60, "--strategy", strategy) for strategy in ("plain", "auto")]
    assert [(outcome.status, outcome.out) for outcome in outcomes] == [(1, "a" * 60)] * 2


@pytest.mark.parametrize(("limit", "status"), [(3, 1), (4, 0)])
def test_the_length_limit_is_no_failure_at_a_complete_match(follow, limit, status):
    outcome = follow('root ::= "xyzw" "q"*', "-n", limit)
    assert (outcome.status, outcome.out, "Raise -n" in outcome.err) == (status, "xyzw"[:limit], bool(status))


def test_a_named_control_token_is_printed(follow, models):
    gbnf = 'root ::= <|spare|> "a" <|spare|>'
    outcome = follow(gbnf, "--raw")
    assert (outcome.status, outcome.out, outcome.err) == (0, "<|spare|>a<|spare|>", "")
    thinker = ("-m", models.thinker, "-t", 1, "-n", 400, "--temp", 1, "--seed", 1)
    assert follow(gbnf, pair=thinker).out == "<|spare|>a<|spare|>"


def test_a_finished_document_that_is_invalid_is_a_failure(run, models):
    Path("s.json").write_text(json.dumps({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}))
    assert run("generate", *models.pair, "Hello", "--schema", "s.json").status == 0
    Path("s.json").write_text(json.dumps(json.loads(Path("s.json").read_text()) | {"uniqueItems": True}))
    outcome = run("generate", *models.pair, "Hello", "--schema", "s.json")
    assert outcome.status == 1
    assert "only on the finished answer" in outcome.err and 'breaks "uniqueItems" at #' in outcome.err
    outcome = run("batch", *models.pair, "--schema", "s.json", stdin=json_lines({"prompt": "Hello"}))
    assert outcome.status == 1 and "uniqueItems" in outcome.records[0]["error"]
