"""Prompts, files and flags as people really give them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from specdec_cli.cli.spellings import unescape
from specdec_cli.engine import Engine
from tests import tiny_models
from tests.commands import child, models_fixture, run_fixture  # noqa: F401
from tests.running import COMMAND, specdec


@pytest.fixture
def requests(monkeypatch):
    """Each one that reaches the engine."""
    seen, prepare = [], Engine.prepare
    monkeypatch.setattr(Engine, "prepare", lambda self, request: seen.append(request) or prepare(self, request))
    return seen


@pytest.fixture
def generate(run, models):
    return lambda *arguments, **options: run("generate", *models.pair, "-n", 8, *arguments, **options)


def test_several_files_go_in_order_each_under_its_name(generate, requests):
    Path("a.txt").write_text("one\n")
    Path("empty.py").touch()
    assert generate("-f", "a.txt", "Why?").status == 0
    assert generate("-f", "a.txt", "-f", "-", "-f", "empty.py", "Why?", stdin=b"two\r\n").status == 0
    assert [request.messages[0]["content"] for request in requests] == [
        "one\n\nWhy?",
        "a.txt:\none\n\nstdin:\ntwo\n\nempty.py:\n\nWhy?",
    ]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("-f missing.txt -f a.txt", "missing.txt"),
        ("-f - -f -", "only once"),
        ("-f - Why", "Stdin is empty"),
        ("-p one -p two", "twice"),
        ("-fa on Hello", "no flag -fa"),
        ("-ts 1,1 Hello", "no flag -ts"),
        ("-no-cnv Hello", "no flag -no-cnv"),
        ("-temp 1 Hello", "Did you mean --temp?"),
        ("--no-draft --strategy fixed Hello", "--no-draft"),
    ],
)
def test_what_would_be_lost_or_misread_is_refused(generate, flags, phrase):
    Path("a.txt").write_text("one")
    outcome = generate(*flags.split())
    assert (outcome.status, outcome.out) == (2, "") and phrase in outcome.err


def test_a_second_file_from_a_glob_is_not_sent_as_a_name_in_silence(generate):
    for name in ("a.txt", "b.txt"):
        Path(name).write_text("one")
    assert "put -f before it" in generate("-f", "a.txt", "b.txt").err


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--temperature 0.5", "temp", 0.5),
        ("--temp -1", "temp", 0),
        ("--top_k=-1", "top_k", 0),
        ("--top-p 1.5", "top_p", 1),
        ("-s 7", "seed", 7),
        ("--seed 1 --seed 2", "seed", 2),
        ("--n-predict 3", "max_tokens", 3),
        ("-n3", "max_tokens", 3),
        ("-n -2 -c 40", "max_tokens", None),
        ("-t -1", "threads", None),
        ("--n-gpu-layers auto", "gpu_layers", None),
        ("-ngld -2", "gpu_layers_draft", -1),
        ("-rea 0", "reasoning", "off"),
        ("--reasoning auto", "reasoning", None),
        ("--system-prompt -fa", "system", "-fa"),
        ("--spec-draft-n-max 2", "draft_max", 2),
        ("-ctk iq4_nl", "cache_type_k", "iq4_nl"),
        ("-ctk f8_e4m3 -ctv f8_e4m3", "cache_type_v", "f8_e4m3"),
        (r"-r \n --stop a\\nb\d", "stop", ("\n", r"a\nb\d")),
        ("--color off", "raw", False),
    ],
)
def test_llama_cpps_spellings_and_values(generate, requests, flags, key, value):
    outcome = generate(*flags.split(), "Hello")
    assert outcome.status == 0 or "context is full" in outcome.err, outcome
    assert getattr(requests[0].options, key) == value and requests[0].messages[0]["content"] == "Hello"


def test_escapes_are_those_of_llama_cpp_and_only_in_the_flag(run, models, requests):
    assert unescape(r"\t\r\'\"\xc3\xa9\x4\ " + "\\") == "\t\r'\"é\\x4\\ \\"
    Path("stop.yaml").write_text(r"stop: '\n'")
    run(
        "batch",
        *models.pair,
        "--profile",
        "stop.yaml",
        "-n",
        2,
        stdin=b'{"prompt": "a"}\n{"prompt": "a", "stop": "\\\\t"}',
    )
    assert [request.options.stop for request in requests] == [(r"\n",), (r"\t",)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_reads_as_utf_8_does(run, models, generate, requests, encoding):
    def saved(text):
        return f"\ufeff{text}".encode(encoding)

    Path("a.txt").write_bytes(saved("caf\xe9 \u0a0a\r\n\U0001f600\r\n"))
    generate("-f", "a.txt", "--predict", "a.txt")
    generate(stdin=Path("a.txt").read_bytes())
    run("batch", *models.pair, "-n", 2, stdin=saved('{"prompt": "caf\xe9 \u0a0a\\n\U0001f600"}\r\n\r\n'))
    assert [request.messages[0]["content"] for request in requests] == ["caf\xe9 \u0a0a\n\U0001f600"] * 3
    assert "not valid UTF-16" in generate(stdin=saved("abc")[:-1]).err


def test_an_id_keeps_every_digit_and_a_repeated_key_is_an_error(run, models):
    lines = b'{"id": [0.12345678901234567890123, 1.10], "prompt": "a"}\n{"prompt": "a", "Prompt": "b"}'
    outcome = run("batch", *models.pair, "-n", 1, stdin=lines)
    assert '"id": [0.12345678901234567890123, 1.10]' in outcome.out
    assert "twice" in outcome.records[1]["error"]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [("schema: a.json", "pass --schema"), ("flavour: 1", "--help"), (r'system: "\U00110000"', "no Unicode character")],
)
def test_a_profiles_error_is_true(generate, line, phrase):
    Path("own.yaml").write_text(line)
    outcome = generate("--profile", "own.yaml", "Hello")
    assert outcome.status == 2 and phrase in outcome.err and "Did you mean" not in outcome.err


def test_an_empty_pipe_gets_a_notice_and_the_null_device_does_not(models):
    arguments = ("generate", *models.pair, "-n", 2, "Write a commit message.")
    assert b"Stdin was empty" in specdec(*arguments, stdin=b"").stderr
    with child(*arguments, stdin=subprocess.DEVNULL) as process:
        assert b"Stdin" not in process.communicate()[1]


def test_a_control_token_can_be_a_stop_string(run, tmp_path):
    eos = {"tokenizer.ggml.eos_token_id": tiny_models.IM_END}
    model = tiny_models.write_model(tmp_path / "spare.gguf", ends=True, end_token="<|spare|>", metadata=eos)
    arguments = ("generate", "-m", model, "-t", 1, "--raw", "-n", 600, "--json", "-p", "Hello")
    tokens = run(*arguments).json["token_ids"]
    stopped = run(*arguments, "--stop", "<|spare|>").json
    assert stopped["token_ids"] == tokens[: tokens.index(tiny_models.SPARE) + 1] != tokens
    assert stopped["finish_reason"] == "stop" and "spare" not in stopped["text"]


def test_only_as_much_of_a_prediction_is_indexed_as_could_serve(generate):
    Path("big.txt").write_text("word " * 800_000)
    result = generate("--predict", "big.txt", "--json", "Hello").json
    assert result["text"] == generate("Hello").out and "first 65,536 characters" in result["stats"]["notices"][0]


def test_a_closed_stderr_changes_neither_the_answer_nor_the_status(run, models):
    reader, writer = os.pipe()
    os.close(reader)
    for flags in (("-n", 200), ("-c", 100), ("--temp", "hot")):
        arguments = ("generate", "-m", models.thinker, "-t", 1, "--reasoning", "off", *flags, "Hello")
        expected = run(*arguments)
        with child(*arguments, stderr=writer) as process:
            assert (process.communicate()[0].decode(), process.returncode) == (expected.out, expected.status)
    os.close(writer)


@pytest.mark.parametrize("flags", [("-n", 8), ("-q", "-c", 32), ("-q", "-n", 8)])
def test_in_one_pipe_what_follows_the_answer_starts_a_line(run, models, flags):
    arguments = ("generate", *models.pair, *flags, "-p", "Hello")
    expected = run(*arguments)
    with child(*arguments, stderr=subprocess.STDOUT) as process:
        rest = process.communicate()[0].decode().removeprefix(expected.out)
    assert not expected.out.endswith("\n") and rest[:3] == (expected.err and "\n" + expected.err[:2])


@pytest.mark.parametrize("module", ["typer", "numpy", "llama_cpp"])
def test_ctrl_c_during_an_import_is_quiet(models, module):
    hook = (
        f"lambda event, facts: event == 'import' and facts[0] == {module!r} and os.kill(os.getpid(), {signal.SIGINT:d})"
    )
    program = f"import os, sys; sys.addaudithook({hook}); {COMMAND[-1]}"
    command = [sys.executable, "-c", program, "generate", "-m", models.target, "-p", "Hello"]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_cut_off_header_gives_one_line_with_the_reason(models, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(models.target.read_bytes()[:1000])
    message = specdec("generate", "-m", cut, "-p", "Hello").stderr.decode()
    assert message.count("\n") == 1 and "cut off" in message and "no reason" not in message


def test_the_no_draft_arm_uses_no_built_in_head(run, tiny):
    arguments = ("-m", tiny("qwen35", mtp="built-in"), "-t", 1, "-n", 4, "--json")
    assert run("generate", *arguments, "Hi").json["stats"]["draft_device"] == "CPU"
    assert run("generate", *arguments, "--no-draft", "Hi").json["stats"]["draft_device"] is None
    Path("one.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    arms = run("bench", *arguments, "--prompts", "one.jsonl", "--repeats", 1).json["arms"]
    assert {arm["name"]: arm["no_draft"] for arm in arms}.items() >= {"auto": False, "auto, no draft": True}.items()


def test_thinking_with_no_answer_is_a_failure(run, models):
    flags = ("-m", models.thinker, "-t", 1, "-q", "-n", 3)
    outcome = run("generate", *flags, "Hello")
    assert (outcome.status, outcome.out) == (1, "") and "Raise -n, or try --reasoning off" in outcome.err
    assert run("generate", *flags, "--reasoning", "off", "Hello").status == 0
    outcome = run("batch", *flags, stdin=b'{"prompt": "Hello"}')
    assert outcome.status == 1 and "thinking" in outcome.records[0]["error"]


def test_a_character_that_the_vocabulary_lacks_gets_a_notice(run, tmp_path, monkeypatch):
    tokens = tiny_models._plain_tokens("gpt2")
    tokens[4] = ("lacking", tokens[4][1])
    monkeypatch.setattr(tiny_models, "_plain_tokens", lambda tokenizer: list(tokens))
    flags = ("generate", "-m", tiny_models.write_model(tmp_path / "lacking.gguf"), "-t", 1, "-n", 1)
    assert "cannot spell U+0004" in run(*flags, "a\x04b").err
    assert "cannot spell" not in run(*flags, "a\tb\n\xe9\u2581\U0001f600").err


def test_a_full_context_advises_c_only_where_it_can_help(run, tiny):
    flags = ("generate", "-m", tiny(context_length=64), "-t", 1, "-q", "Hello")
    assert "Raise -c" in run(*flags, "-c", 40).err
    assert "Raise -c" not in (message := run(*flags).err) and "trained" in message
