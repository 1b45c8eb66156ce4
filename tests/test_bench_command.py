"""`specdec bench` as a user runs it: its input, its three outputs and the command that it advises."""

import json
import re
import shlex
from collections import Counter
from dataclasses import replace

import pytest
import typer

from specdec_cli.cli.app import app
from specdec_cli.cli.jobs import read_settings
from specdec_cli.config.options import PARSERS
from specdec_cli.config.profiles import build_settings
from specdec_cli.errors import UsageError
from specdec_cli.measure.bench.command import generate_command
from specdec_cli.measure.bench.suite import Case, read_suite
from specdec_cli.ui import document
from specdec_cli.ui.bench_report import bench_blocks
from specdec_cli.ui.console import make_console
from tests.racing import race, write_prompts
from tests.running import generate, settings_for, specdec
from tests.tiny_models import DRAFT_NOISE, write_model

ODD = "[bold]a|b*<i>\x1b[2J"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    return write_model(folder / f"{ODD}.gguf"), write_model(folder / "the draft.gguf", noise=DRAFT_NOISE)


@pytest.fixture
def report(models):
    return race(settings_for(models[0], model_draft=models[1], max_tokens=8), cases=[Case(1, ODD, "Hello")])


def test_the_built_in_suite_meets_every_category_before_any_twice():
    categories = [case.category for case in read_suite()]
    assert set(categories[:6]) == {"chat", "code", "edit", "maths", "summary", "translation"}
    assert set(Counter(categories).values()) == {2}


def test_prompts_may_be_turns_and_come_from_windows(tmp_path):
    lines = [
        '{"question_id": 81, "category": "Writing", "turns": ["One\\r\\ntwo", "And again"]}',
        '{"category": "writing ", "prompt": "Three"}',
        "",
        '{"Prompt": "Vier"}',
    ]
    (path := tmp_path / "prompts.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_suite(path) == [Case(1, "writing", "One\ntwo"), Case(4, "other", "Vier"), Case(2, "writing", "Three")]


@pytest.mark.parametrize(
    "line", ["{oops", "[1]", '{"prompt": 3}', '{"prompt": " "}', '{"turns": []}', '{"prompt": "a", "category": [1]}']
)
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "prompts.jsonl").write_text(f'{{"prompt": "Hi"}}\n\n{line}\n')
    with pytest.raises(UsageError, match="line 3,"):
        read_suite(path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--prompts", "bad.jsonl"], "bad.jsonl, line 2, has no prompt"),
        (["--strategies", "auto,fast"], "Each of --strategies must be one of"),
        (["--strategies", "fixed"], "needs a draft model"),
        (["--draft-max", "2,x"], "--draft-max must be"),
        (["--time", "nan"], "--time must be"),
        (["--json", "--markdown"], "not both"),
        (["--server-args", "-x"], "Add --llama-server"),
        (["--llama-server", "./nothing"], "is not a program"),
        (["--llama-server", "./nothing", "--server-args", "'a"], "Check its quotes"),
    ],
)
def test_bad_usage_is_named_before_any_model_is_looked_for(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_prompts(tmp_path / "bad.jsonl", {"prompt": "Hi"}, {"text": "Hi"})
    with pytest.raises(UsageError, match=re.escape(words)):
        app(["bench", "-m", "missing.gguf", *arguments], standalone_mode=False)


def test_json_is_versioned_and_its_advice_runs_with_the_default_profiles_settings(models, tmp_path):
    target, draft = models
    (profile := tmp_path / "mine.yaml").write_text(
        json.dumps({"model": str(target), "model_draft": str(draft), "threads": 1, "repeat_penalty": 2})
    )
    prompts = write_prompts(tmp_path / "prompts.jsonl", {"prompt": "Hello"})
    done = specdec("bench", "--prompts", prompts, "-n", 8, "--json", "-q", env={"SPECDEC_PROFILE": str(profile)})
    assert (done.returncode, done.stderr) == (0, b"")
    report = json.loads(done.stdout)
    assert (report["format"], report["hardware"]["threads"], report["ended_by"]) == (1, 1, "completion")
    assert report["versions"].keys() == {"specdec", "llama_cpp_python", "python"}
    assert {"baseline", "auto", "fixed", "auto, no draft"} <= {arm["name"] for arm in report["arms"]}
    assert all(arm["speedup"] > 0 and arm["runs"] == 3 for arm in report["arms"])
    advised = specdec(*shlex.split(report["advice"]["command"])[1:], "-p", "Hi", "-n", 40, "--json")
    assert json.loads(advised.stdout)["token_ids"] == generate(target, "Hi", max_tokens=40, repeat_penalty=2).token_ids


def settings_of(command):
    generate_itself = typer.main.get_command(app).commands["generate"]
    given = generate_itself.make_context("generate", shlex.split(command)[2:]).params
    return read_settings({key: value for key, value in given.items() if key in (*PARSERS, "profile") and value != ()})


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, ""),
        ({"strategy": "auto", "accept": "match"}, "--strategy auto --accept match"),
        ({"strategy": "auto", "accept": "match", "model_draft": None}, "-m /t.gguf --strategy auto --accept match"),
        ({"model_draft": "/my d.gguf", "draft_max": 0}, "-md '/my d.gguf' --draft-max 0"),
        ({"fast_math": False, "gpu_layers": 0}, "--gpu-layers 0 --no-fast-math"),
        ({"chat_template_kwargs": {"a": False}, "temp": 0.0}, """--chat-template-kwargs '{"a": false}' --temp 0.0"""),
    ],
)
def test_the_command_gives_the_arms_settings_over_a_profile(tmp_path, changes, flags):
    (profile := tmp_path / "p.yaml").write_text(
        "{model: /t.gguf, model_draft: /d.gguf, strategy: tree, accept: relaxed, fast_math: true, temp: 0.7}"
    )
    wanted = replace(build_settings({}, str(profile)), **changes)
    command = generate_command(replace(wanted, max_tokens=8, system="A secret."), str(profile), names_model=False)
    assert command == f"specdec generate --profile {profile} {flags}".strip()
    assert settings_of(command) == wanted


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"strategy": "auto"}, ""),
        ({"strategy": "plain", "model_draft": None, "draft_max": 4}, "--strategy plain"),
        ({"strategy": "auto", "model_draft": None}, "-m {model} --no-draft"),
    ],
)
def test_the_default_profile_needs_no_flags(changes, flags):
    wanted = replace(build_settings({}, None), **changes)
    assert generate_command(wanted, None, False) == f"specdec generate {flags.format(model=wanted.model)}".strip()


def test_markdown_keeps_names_as_text_and_folders_out(report, models):
    body = document.markdown(bench_blocks(report)).split("\n")
    command = body.pop(2)
    text = "\n".join(body)
    assert command.startswith("    specdec generate -m ")
    assert str(models[0].parent) not in text
    assert "\x1b" not in text + command
    assert text.count(r"\[bold\]a\|b\*\<i\>\\x1b\[2J") == 2


def test_a_name_cannot_start_a_markdown_list():
    assert document.markdown([document.Line("1. a\n# b"), document.Line("- c")]) == "1\\. a \\# b\n\n\\- c"


@pytest.mark.parametrize("width", [50, 80])
def test_a_terminal_gets_every_figure_within_its_width(report, capsys, monkeypatch, width):
    console = make_console()
    console.width = width
    monkeypatch.setattr(document, "make_console", lambda: console)
    monkeypatch.setattr(document, "is_terminal", lambda stream: True)
    document.show(bench_blocks(report))
    text = capsys.readouterr().out
    lines = [line for line in text.splitlines() if not line.startswith("  specdec generate")]  # That is never wrapped.
    assert max(map(len, lines)) <= width
    assert not any(line.endswith(" ") for line in lines if "  " in line)
    assert "\x1b" not in text and "…" not in text
    assert text.count("[bold]a|b*<i>") >= 3
    assert len(re.findall(r"^ *auto, no draft .* 1/1$", text, re.MULTILINE)) == 2
