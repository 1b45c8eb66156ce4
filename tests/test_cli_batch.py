"""`specdec batch`, and schemas over many seeds."""

import json
from pathlib import Path

import jsonschema
import psutil
import pytest

from specdec_cli.text import grammar
from tests.commands import child, json_lines, models_fixture, next_line, run_fixture  # noqa: F401
from tests.tiny_zoo import BOTH_KERNELS

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture
def schema(run):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    return "--schema", "schema.json"


@pytest.mark.parametrize("kernels", BOTH_KERNELS)
def test_each_result_equals_a_single_run(run, models, kernels):
    flags = (*models.pair, "--kernels", kernels, "--system", "Be brief. " * 20, "-n", 20)
    jobs = [
        ({"prompt": "One", "id": ["any", 1], "note": "mine"}, []),
        ({"prompt": "Two", "temp": 0.9, "seed": 4.0, "stop": None}, ["--temp", 0.9, "--seed", 4]),
        ({"prompt": "Three", "system": "Other", "max-tokens": 5}, ["--system", "Other", "-n", 5]),
        ({"prompt": "One"}, []),
    ]
    outcome = run("batch", *flags, stdin=json_lines(*(line for line, _ in jobs)))
    assert (outcome.status, outcome.err) == (0, "Answered 4 prompts.\n")
    singles = [run("generate", *flags, *own, "--json", line["prompt"]).json for line, own in jobs]
    assert [record["token_ids"] for record in outcome.records] == [single["token_ids"] for single in singles]
    assert [(record["line"], record.get("id")) for record in outcome.records[:2]] == [(1, ["any", 1]), (2, None)]
    shared = 216 if kernels == "specdec" else 192  # All before the user's words, or the whole steps of that.
    assert [record["stats"]["cached_tokens"] for record in outcome.records[:2]] == [0, shared]


def test_bad_lines_get_error_records_and_the_rest_go_on(run, models):
    faults = {
        b"Hello": "not JSON",
        b"[1]": "not a JSON object",
        b'{"text": "a"}': '"prompt"',
        b'{"prompt": 5}': '"prompt"',
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"prompt": "a", "id": NaN}': "number",
        b'{"prompt": "a", "temp": "hot"}': '"temp"',
        b'{"prompt": "a", "temperature": 1}': 'Did you mean "temp"',
        b'{"prompt": "a", "model": "b"}': "as a flag",
        b'{"prompt": "%s"}' % (b"a" * 200): "219 tokens",
        b'{"prompt": "a", "max_tokens": 500}': "context is full",
    }
    good = b'{"prompt": "a"}'
    outcome = run("batch", *models.pair, "-n", 5, "-c", 100, "-q", stdin=b"\n".join([good, b"", *faults, good]))
    first, *failed, last = outcome.records
    assert [record["line"] for record in outcome.records] == [1, *range(3, len(faults) + 4)]
    for record, phrase in zip(failed, faults.values(), strict=True):
        assert phrase in record["error"]
    assert first["text"] == last["text"] != ""
    assert outcome.status == 1
    assert outcome.err.startswith("specdec: 11 of 13 prompts failed, the first on line 3.")


def test_each_result_is_flushed_and_memory_stays_flat(models, schema):
    sizes = []
    with child("batch", *models.pair, *schema, "-n", 3) as process:
        for number in range(1, 1001):
            process.stdin.write(json_lines({"prompt": f"Question {number}", "seed": number, "temp": 1}))
            process.stdin.flush()
            assert json.loads(next_line(process.stdout))["line"] == number
            if number in (200, 1000):
                sizes.append(psutil.Process(process.pid).memory_info().rss)
    assert sizes[1] - sizes[0] < 3e6


def test_a_grammar_is_parsed_once(run, models, schema, monkeypatch):
    calls, start_grammar = [], grammar.start_grammar
    monkeypatch.setattr(grammar, "start_grammar", lambda *arguments: calls.append(1) or start_grammar(*arguments))
    first, second = run("batch", *models.pair, *schema, stdin=json_lines(*[{"prompt": "a"}] * 2)).records
    assert (first["text"], len(calls)) == (second["text"], 1)


def test_every_seed_validates_whatever_is_proposed(run, models, schema):
    fenced = '```json\n{"name": `a`, "age": -1}\n```\n' * 2
    lines = json_lines(*({"prompt": fenced, "predict": fenced, "seed": seed} for seed in range(50)))
    flags = ("batch", "-m", models.target, "-md", models.unrelated, "-t", 1, "--temp", 1, *schema)
    texts = {}
    for strategy in ("plain", "fixed", "auto"):
        outcome = run(*flags, "--strategy", strategy, stdin=lines)
        assert outcome.status == 0
        texts[strategy] = [record["text"] for record in outcome.records]
        if strategy == "fixed":
            assert any(record["stats"]["drafted"] > record["stats"]["accepted"] for record in outcome.records)
    assert texts["plain"] == texts["fixed"] == texts["auto"]
    assert len(set(texts["auto"])) > 25
    for text in texts["auto"]:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_half_a_document_is_a_failure(run, models, schema):
    outcome = run("generate", *models.pair, *schema, "Hello", "-n", 5, "-q")
    assert outcome.status == 1
    assert "schema.json" in outcome.err and "Raise -n" in outcome.err


def test_a_schema_leaves_the_thinking_free(run, models, schema):
    flags = ("generate", "-m", models.thinker, "-t", 1, "Hello", "-n", 400, "--temp", 1, "--seed", 1, "--json")
    record = run(*flags, *schema).json
    assert record["thinking"] == run(*flags).json["thinking"] != ""
    jsonschema.validate(json.loads(record["text"]), SCHEMA)


def test_progress_counts_towards_the_number_of_prompts(run, models, monkeypatch, tmp_path):
    monkeypatch.setattr("specdec_cli.cli.batch.LOGGED_PROGRESS_SECONDS", 0)
    (tmp_path / "prompts.jsonl").write_bytes(lines := json_lines(*[{"prompt": "Hi"}] * 3))
    assert "Answered 2 of 3 in" in run("batch", *models.pair, "-n", 2, "prompts.jsonl").err
    assert "Answered 2 so far" in run("batch", *models.pair, "-n", 2, stdin=lines).err
