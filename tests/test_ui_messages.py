"""What surrounds an answer on stderr: messages, progress and the summary."""

import io
import sys
import threading

import pytest

from specdec_cli.decoding.stats import Stats
from specdec_cli.ui import progress
from specdec_cli.ui.console import make_console, print_error, print_note, printable
from specdec_cli.ui.progress import TerminalReporter
from specdec_cli.ui.stream import AnswerStream
from specdec_cli.ui.summary import print_summary
from tests.emulator import STATS, attach_fixture, round_of  # noqa: F401


def test_printable_spells_out_controls():
    assert printable("a\tb\r\nc\rd\x1b\x00\x7f\x9b\udcffé") == "a\tb\nc\\rd\\x1b\\x00\\x7f\\x9b\\udcffé"


def test_messages_are_plain_text(capsys):
    print_error("[red]x\x1b")
    print_note(":smile:\x07")
    assert capsys.readouterr() == ("", "specdec: [red]x\\x1b\n:smile:\\x07\n")


@pytest.mark.parametrize(
    ("on_terminal", "variable", "value", "styled"),
    [
        (True, "TERM", "xterm", True),
        (True, "NO_COLOR", "1", False),
        (True, "TERM", "dumb", False),
        (False, "FORCE_COLOR", "1", False),
        (False, "TTY_COMPATIBLE", "1", False),
    ],
)
def test_console_styles_only_a_willing_terminal(attach, monkeypatch, on_terminal, variable, value, styled):
    attach(**({} if on_terminal else {"stdout": io.StringIO()}))
    monkeypatch.setenv(variable, value)
    make_console().print("[red]1[/red] :smile:", style="bold green")
    assert "[red]1[/red] :smile:" in sys.stdout.getvalue()
    assert ("\x1b" in sys.stdout.getvalue()) == styled


@pytest.mark.parametrize("width", [30, 120])
def test_bars_nest_and_leave_only_the_notices(attach, width):
    terminal, reporter = attach(width), TerminalReporter(False)
    terminal.write("before\n")
    with reporter.task("[b]Outer", 4) as outer:
        outer(1)
        with reporter.task("Inner " + "long " * 10, 10) as inner:
            assert terminal.shows("Inner")
            assert terminal.shows("[b]Outer")
            worker = threading.Thread(target=inner, args=[15])
            worker.start()
            worker.join()
            reporter.notice("note")
            before, note, first, second = terminal.rows
            assert (before, note) == ("before", "note")
            assert "25%" in first
            assert second.endswith("99% 0:00 left")
        assert len(terminal.rows) == 3
    assert terminal.rows == ["before", "note"]
    assert not terminal.screen.cursor.hidden


def test_a_quick_task_shows_nothing(attach, monkeypatch):
    monkeypatch.setattr(progress, "APPEAR_SECONDS", 1000)
    terminal = attach()
    with TerminalReporter(False).task("Quick", 0) as advance:
        advance(1)
    assert terminal.getvalue() == ""


def test_tasks_and_notices_keep_out_of_an_answer(attach):
    terminal, reporter = attach(), TerminalReporter(False)
    with AnswerStream(reporter) as answer:
        with reporter.task("Early", 2):
            assert terminal.shows("Early")
        answer.write(round_of("one"))
        with reporter.task("Late", 2) as advance:
            advance(1)
            reporter.notice("note")
            assert terminal.shows("Late 50%")
        answer.write(round_of(" two"))
        assert "accepted" in terminal.rows[1]
    assert terminal.rows == ["one two", "note"]


def test_the_usual_summary_is_three_lines(capsys):
    print_summary(STATS, "stop")
    assert capsys.readouterr() == (
        "",
        "41 tokens, 20.0 tokens/s, prompt 30 tokens in 0.50 s\n"
        "accepted 25 of 40 guesses (62%), 2.56 tokens per target pass\n"
        "strategy auto, target on CPU\n",
    )


@pytest.mark.parametrize(
    ("fields", "reason", "phrase"),
    [
        ({}, None, "0 tokens (interrupted)"),
        ({"generated_tokens": 1}, "length", "1 token (reached -n)"),
        ({}, "stop", "no guesses were made"),
        ({"drafted": 9}, "stop", "accepted 0 of 9 guesses (0%)"),
        ({"cached_tokens": 7}, "stop", "(7 cached)"),
        ({"strategy": "tree", "draft_passes": 5}, "stop", "5 draft passes"),
        ({"strategy": "staged", "stage_passes": 1}, "stop", "1 stage pass"),
        ({"relaxed": 3}, "stop", "3 by the relaxed rule"),
        ({"paused_tokens": 12}, "stop", "the draft model was skipped for 12 tokens"),
        ({"accepted_from": {"lookup": 2, "draft": 7}}, "stop", "7 from the draft model, 2 from earlier text"),
        (
            {"drafted": 9, "plain_seconds": 5, "decode_seconds": 1.5, "draft_prefill_seconds": 0.5},
            "stop",
            "about 2.5x as fast as plain decoding, 3.0 s saved",
        ),
        ({"rollback_seconds": 0.1, "decode_seconds": 2}, "stop", "rollback 0.10 s (5% of decoding)"),
        ({"seed": 0}, "stop", "seed 0"),
        ({"draft_device": "CUDA0"}, "stop", "draft on CUDA0"),
        ({"bit_exact": False}, "stop", "only up to rounding"),
        ({"notices": ("[b]\x1b",)}, "stop", "\n[b]\\x1b\n"),
    ],
)
def test_the_summary_adds_what_applies(capsys, fields, reason, phrase):
    print_summary(Stats(**fields), reason)
    assert phrase in capsys.readouterr().err


def test_a_narrow_summary_breaks_between_figures(attach):
    terminal = attach(40)
    print_summary(STATS, "stop")
    assert terminal.rows == [
        "41 tokens, 20.0 tokens/s,",
        "  prompt 30 tokens in 0.50 s",
        "accepted 25 of 40 guesses (62%),",
        "  2.56 tokens per target pass",
        "strategy auto, target on CPU",
    ]
