"""Bad input gets one short line that names its cause."""

import socket
from pathlib import Path

import pytest

from specdec_cli.system.inputs import MAX_INPUT_BYTES
from tests.commands import models_fixture, run_fixture  # noqa: F401
from tests.running import specdec


@pytest.fixture(autouse=True)
def bad_files(run, models):
    files = {
        "empty.gguf": b"",
        "cut.gguf": models.draft.read_bytes()[:20_000],
        "page.gguf": b"<!DOCTYPE html><html>Not found</html>",
        "base.gguf": models.base.read_bytes(),
        "typo.yaml": b"temprature: 1",
        "empty.txt": b"\n",
        "latin.txt": b"ok\ncaf\xe9",
        "cut.json": b'{"type": ',
        "any.json": b"{}",
        "open.gbnf": b'root ::= ("a"',
        "broken.jinja": b"{% if %}",
    }
    for name, data in files.items():
        Path(name).write_bytes(data)


def assert_refused(outcome, status, *phrases):
    assert (outcome.status, outcome.out) == (status, "")
    assert outcome.err.startswith("specdec: ") and outcome.err.count("\n") == 1 and len(outcome.err) < 400
    assert [phrase for phrase in phrases if phrase not in outcome.err] == [], outcome.err


@pytest.mark.parametrize("flag", ["-m", "-md"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing.gguf", "no file"), ("empty.gguf", "empty"), ("cut.gguf", "cut off"), ("page.gguf", "not a GGUF")],
)
def test_a_bad_model_file(run, models, flag, name, cause):
    assert_refused(run("generate", *models.pair, flag, name, "-q", "Hello"), 1, name, cause)


@pytest.mark.parametrize(
    ("flags", "status", "phrases"),
    [
        ("-m base.gguf Hello", 2, ["base.gguf", "--raw"]),
        ("--profile typo.yaml Hello", 2, ["typo.yaml", "temprature", "temp?"]),
        ("--profile nonesuch Hello", 2, ["nonesuch", "smollm2"]),
        ("--temp nan Hello", 2, ["--temp", "0 to 100"]),
        ("--top-p most Hello", 2, ["--top-p", "0 to 1"]),
        ("-n 0 Hello", 2, ["--max-tokens"]),
        ("--strategy best Hello", 2, ["--strategy", "auto"]),
        ("-c 10 Hello", 1, ["24 tokens", "holds 10", "-c 280"]),
        ("", 2, ["prompt is empty"]),
        ("-p Hello Hello", 2, ["twice"]),
        ("caf\udce9", 2, ["UTF-8"]),
        ("-f latin.txt", 2, ["latin.txt", "line 2", "UTF-8"]),
        ("-f missing.txt", 2, ["missing.txt"]),
        ("-f empty.txt Hello", 2, ["empty.txt", "empty"]),
        ("-f .", 2, ["folder"]),
        ("--predict missing.txt Hello", 2, ["prediction", "missing.txt"]),
        ("--schema cut.json Hello", 2, ["cut.json"]),
        ("--schema any.json --stop } Hello", 2, ["--stop"]),
        ("--schema any.json --grammar-file open.gbnf Hello", 2, ["not both"]),
        ("--grammar-file open.gbnf Hello", 2, ["open.gbnf"]),
        ("--chat-template-file broken.jinja Hello", 1, ["broken.jinja", "--raw"]),
        ("--chat-template-kwargs think Hello", 2, ["--chat-template-kwargs", "JSON"]),
        ("--raw --system Hi Hello", 2, ["--raw", "--system"]),
    ],
)
def test_bad_flags(run, models, flags, status, phrases):
    assert_refused(run("generate", *models.pair, "-q", *flags.split()), status, *phrases)


@pytest.mark.parametrize(
    ("stdin", "phrase"),
    [(b"caf\xe9", "UTF-8"), (b" \n", "empty"), (b"y\n" * MAX_INPUT_BYTES, "4 MiB")],
    ids=["latin", "blank", "endless"],
)
def test_bad_stdin(run, models, stdin, phrase):
    assert_refused(run("generate", *models.pair, stdin=stdin), 2, phrase)


@pytest.mark.parametrize(
    ("flags", "status", "phrase"),
    [
        ("--grammar-file open.gbnf", 2, "open.gbnf"),
        ("--schema any.json --stop }", 2, "--stop"),
        ("--chat-template-file broken.jinja", 1, "broken.jinja"),
        ("-m base.gguf", 2, "no chat template"),
        ("missing.jsonl", 2, "missing.jsonl"),
        ("empty.txt", 2, "no prompts"),
    ],
)
def test_what_would_fail_every_line_stops_a_batch_at_once(run, models, flags, status, phrase):
    assert_refused(run("batch", *models.pair, *flags.split(), stdin=b'{"prompt": "a"}\n' * 2), status, phrase)


def test_chat_needs_a_terminal(run, models):
    assert_refused(run("chat", *models.pair), 2, "terminal", "specdec generate")


def test_no_network(tmp_path):
    with socket.socket() as deaf:  # Bound but not listening, so it refuses every connection.
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        done = specdec("generate", "-m", "owner/repo:Q8_0", "-p", "Hello", env=hub | {"no_proxy": "127.0.0.1"})
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
    assert b"owner/repo" in done.stderr
