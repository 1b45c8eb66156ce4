"""The command as a process: in pipes, on a terminal, and under signals."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import (  # noqa: F401
    ENDLESS,
    PATIENCE_SECONDS,
    child,
    json_lines,
    models_fixture,
    next_line,
    on_terminal,
    run_fixture,
)
from tests.running import specdec

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_redirected_output_is_the_completion_and_plain_lines(run, models):
    flags = ("generate", *models.pair, "-p", "Hello", "-n", 30, "--color")
    text = run(*flags, "--json").json["text"].encode()
    usual, quiet = specdec(*flags, env={"FORCE_COLOR": "1"}), specdec(*flags, "-q")
    assert (usual.returncode, usual.stdout) == (0, text)
    assert b"30 tokens (reached -n)" in usual.stderr.splitlines()[0] and not set(usual.stderr) & set(b"\x1b\r")
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, text, b"")


@pytest.fixture
def emoji(run, models):
    """Flags for an answer of four-byte characters, whose bytes are four tokens that the draft may get wrong."""
    Path("emoji.gbnf").write_text("root ::= [😀-🙏]{10}", encoding="utf-8")
    return "generate", *models.pair, "Hello", "--grammar-file", "emoji.gbnf", "--strategy", "fixed", "--draft-max", 2


def test_a_limit_inside_a_character_drops_the_part(run, emoji):
    whole = run(*emoji, "--json").json
    assert len(whole["text"]) == 10
    assert 0 < whole["stats"]["accepted"] < whole["stats"]["drafted"]
    assert [run(*emoji, "-n", limit).out for limit in range(4, 9)] == [whole["text"][0]] * 4 + [whole["text"][:2]]


def test_split_characters_arrive_whole_in_any_locale_and_in_colour(run, emoji):
    text = run(*emoji).out
    assert specdec(*emoji, env=ASCII_LOCALE).stdout == text.encode()
    with on_terminal(*emoji, "--color", "-n", 39, env=ASCII_LOCALE) as session:
        assert session.finish() == 1
    assert "\x1b[32m" in session.output.decode() or "\x1b[35m" in session.output.decode()
    assert session.text.splitlines()[0] == text[:9]


def test_an_argument_is_utf8_in_the_c_locale(run, models):
    flags = ("generate", *models.pair, "café 😀", "--system", "é", "-n", 20)
    assert specdec(*flags, env={"LC_ALL": "C"}).stdout.decode() == run(*flags).out


def test_markup_and_escapes_in_the_answer_stay_text(run, models):
    Path("hostile.gbnf").write_text(r'root ::= "[bold]:smile:\x1b[2J<|im_end|>"')
    flags = ("generate", *models.pair, "Hello", "--grammar-file", "hostile.gbnf", "--color")
    assert run(*flags).out == "[bold]:smile:\x1b[2J<|im_end|>"
    with on_terminal(*flags, env={"NO_COLOR": "1"}) as session:
        assert session.finish() == 0
    assert session.text.splitlines()[0] == r"[bold]:smile:\x1b[2J<|im_end|>"
    assert b"strategy auto" in session.output
    assert b"\x1b[0m" not in session.output


@pytest.mark.parametrize("command", ["generate", "batch"])
def test_a_closed_pipe_ends_the_run_quietly(models, command):
    flags = ENDLESS if command == "generate" else ("-n", 500)
    with child(command, *models.pair, *flags) as process:
        process.stdin.write(json_lines(*[{"prompt": "Hello"}] * 100))
        process.stdin.close()
        assert process.stdout.read(5)
        process.stdout.close()
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize("command", ["profiles", "check"])
def test_a_listing_that_nobody_reads_is_no_failure(models, command):
    with child(command, *(("-q", "-m", models.target) if command == "check" else ())) as process:
        process.stdout.close()
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (0, b"")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_report_that_nobody_reads_is_no_failure_and_the_profile_is_still_saved(models, tmp_path, flags):
    _, target, _, draft = models.pair[:4]
    with child("pair", target, draft, "-q", "--save", tmp_path / "saved.yaml", *flags) as process:
        process.stdout.close()
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (0, b"")
    assert (tmp_path / "saved.yaml").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("listing", [False, True])
def test_a_full_disk_is_a_failure(models, listing):
    arguments = ("profiles",) if listing else ("generate", *models.pair, "-p", "Hello", "-n", 5)
    with Path("/dev/full").open("wb") as full, child(*arguments, stdout=full) as process:
        assert process.wait(PATIENCE_SECONDS) == 1
        [message] = process.stderr.read().splitlines()
    assert message.startswith(b"specdec: ") and b"No space left" in message


def test_ctrl_c_keeps_the_text_and_sums_up(models):
    with child("generate", *models.pair, "-p", "Hello", *ENDLESS) as process:
        assert process.stdout.read(5)  # With stdin still open, which -p does not wait for.
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert process.returncode == 130
    assert b"(interrupted)" in errors and b"Traceback" not in errors


def test_a_wait_for_stdin_is_announced_and_loses_nothing(run, models):
    flags = ("generate", *models.pair, "Sum up.", "-n", 20)
    with child(*flags) as process:
        process.stdin.write(b"early ")
        process.stdin.flush()
        assert b"Waiting for stdin" in next_line(process.stderr)
        text = process.communicate(b"late", PATIENCE_SECONDS)[0]
    assert text.decode() == run(*flags, stdin=b"early late").out


def test_help_loads_nothing_heavy():
    script = """
import atexit, sys
atexit.register(lambda: print(sorted({"numpy", "llama_cpp", "rich", "yaml"} & set(sys.modules))))
from specdec_cli.cli.app import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "generate", "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "[]")


@pytest.mark.parametrize("command", ["", "generate", "chat", "batch", "bench", "pair", "check", "profiles", "cache"])
def test_every_command_has_help(run, command):
    outcome = run(*command.split(), "--help")
    assert (outcome.status, outcome.err) == (0, "")
    assert "Options:" in outcome.out
