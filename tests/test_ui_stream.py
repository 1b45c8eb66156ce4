"""An answer as a terminal renders it, and the exact text that reaches pipes and files."""

import io
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from specdec_cli.decoding.output import Span
from specdec_cli.decoding.stats import Stats
from specdec_cli.ui import stream
from specdec_cli.ui.console import print_note, printable
from specdec_cli.ui.cursor import Cursor
from specdec_cli.ui.progress import TerminalReporter
from specdec_cli.ui.stream import AnswerStream
from tests.emulator import HOSTILE, Terminal, attach_fixture, play, round_of  # noqa: F401


@pytest.mark.parametrize("width", [5, 17, 30, 120])
@pytest.mark.parametrize("redraw_seconds", [0, 1000])
def test_the_live_line_leaves_the_screen_as_cat_would(attach, monkeypatch, width, redraw_seconds):
    monkeypatch.setattr(stream, "REDRAW_SECONDS", redraw_seconds)
    tokens = ["a", " the", " wrapping", "日本", "語", "😀", "ñ", "q\u0301", "\t", "[b]", "\x1b[2J"] * 5 + ["\n", "\r"]
    choose = random.Random(width)
    rounds = [[Span(t, "draft") for t in choose.choices(tokens, k=choose.randrange(4))] for _ in range(400)]
    terminal, expected = attach(width), Terminal(width)
    play(*(round_of(*spans, stats=Stats(drafted=400, accepted=n)) for n, spans in enumerate(rounds)), colour=True)
    expected.write(printable("".join(span.text for spans in rounds for span in spans)))
    assert "acc" in terminal.getvalue()
    assert terminal.rows == expected.rows
    assert terminal.screen.cursor.x == 0


@pytest.mark.parametrize(
    ("width", "status"),
    [
        (120, "guesses accepted 62% | 2.56 tokens per target pass | 20.0 tokens/s"),
        (50, "accepted 62% | 2.56 tok/pass | 20.0 tok/s"),
        (30, "acc 62% 2.6/pass 20.0 tok/s"),
        (8, "acc 62%"),
    ],
)
def test_the_live_line_follows_the_text_as_it_scrolls(attach, width, status):
    terminal = attach(width)
    with AnswerStream(TerminalReporter(False)) as answer:
        for count in range(1, 10):
            answer.write(round_of("\nline"))
            assert terminal.rows == ["", *["line"] * count, status]


def test_a_token_at_the_right_edge_waits_one_round_at_most(attach):
    terminal = attach(10)
    with AnswerStream(TerminalReporter(False)) as answer:
        answer.write(round_of("01234", "56789"))
        assert terminal.rows == ["01234", "acc 62% 2"]
        answer.write(round_of())
        assert terminal.rows == ["0123456789"]
        answer.write(round_of("a", "bcdefghij"))
    assert terminal.rows == ["0123456789", "abcdefghij"]


def test_text_already_on_the_row_is_kept(attach):
    terminal = attach(10)
    terminal.write("Q: ")
    play(*map(round_of, "0123456789ab"))
    assert terminal.rows == ["Q:", "0123456789", "ab"]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("\u2764\ufe0f", {1, 2}),
        ("👩\u200d💻", {2, 3, 4, 5}),
        ("का", {1, 2}),
        ("का" * 20, set()),
        ("का" * 20 + "\na", {1}),
    ],
)
def test_the_cursor_allows_for_widths_that_terminals_dispute(text, columns):
    assert Cursor(80).after(text).columns == columns


def test_after_a_resize_the_live_line_waits_for_a_new_line(attach, monkeypatch):
    terminal = attach(40)
    with AnswerStream(TerminalReporter(False)) as answer:
        answer.write(round_of("one"))
        monkeypatch.setenv("COLUMNS", "20")
        answer.write(round_of(" two"))
        assert terminal.rows == ["one two"]
        answer.write(round_of("\nthree"))
        assert terminal.rows == ["one two", "three", "acc 62% 2.6/pass 20"]


def test_redraws_are_rationed(attach, monkeypatch):
    monkeypatch.setattr(stream, "monotonic", itertools.count(0, 1 / 256).__next__)
    terminal = attach(300)
    play(*(round_of("x", stats=Stats(generated_tokens=n, decode_seconds=1)) for n in range(256)))
    assert terminal.getvalue().count("guesses accepted n/a") == 10


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_live_line_goes_after_a_failure(attach, error):
    terminal = attach()
    with pytest.raises(error), AnswerStream(TerminalReporter(False)) as answer:
        answer.write(round_of("half an ans"))
        raise error
    print_note("next")
    assert terminal.rows == ["half an ans", "next"]


def test_hostile_text_stays_text_however_it_is_split(attach):
    terminal = attach(120)
    play(*map(round_of, HOSTILE + "\r"))
    assert terminal.rows == ["[bold]a[/bold] :smile: \\x1b[2J\\x1b]0;title\\x07 \\x9b31m <|im_end|>", "b\\rc\\r"]


def test_colour_shows_the_source(attach):
    terminal = attach()
    play(round_of(*(Span("x", source) for source in ("draft", "target", "lookup", "grammar"))), colour=True)
    assert [terminal.screen.buffer[0][x].fg for x in range(4)] == ["green", "default", "cyan", "magenta"]


def test_no_color_keeps_the_live_line_but_no_style(attach, monkeypatch):
    terminal = attach()
    monkeypatch.setenv("NO_COLOR", "1")
    play(round_of(Span("hm", "draft", True), Span("x", "draft")), colour=True)
    assert "accepted" in terminal.getvalue()
    assert "\x1b[0m" not in terminal.getvalue()


@pytest.mark.parametrize(("quiet", "term"), [(True, "xterm"), (False, "dumb")])
def test_quiet_and_dumb_terminals_get_only_the_text(attach, monkeypatch, quiet, term):
    terminal = attach()
    monkeypatch.setenv("TERM", term)
    with TerminalReporter(quiet).task("Reading", 1) as advance:
        advance(1)
    play(round_of("a\n"), round_of("b"), quiet=quiet)
    assert terminal.getvalue() == "a\nb\n"


def test_thinking_is_dim_and_ends_its_line(attach):
    terminal = attach()
    play(round_of(Span("hm", "target", True)), round_of("yes"))
    assert terminal.rows == ["hm", "yes"]
    assert "\x1b[2mhm\x1b[0m" in terminal.getvalue()


@pytest.mark.parametrize(
    ("options", "out", "err"),
    [({}, HOSTILE, "hm\\x1b\n"), ({"quiet": True}, HOSTILE, ""), ({"show_text": False}, "", "")],
)
def test_pipes_get_exactly_the_completion(capsys, options, out, err):
    play(round_of(Span("hm\x1b", "draft", True)), round_of(Span(HOSTILE, "draft")), colour=True, **options)
    assert capsys.readouterr() == (out, err)


def test_a_pipe_gets_each_round_at_once_and_the_terminal_only_a_line_end(attach):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with os.fdopen(writer, "w") as pipe:
        terminal = attach(stdout=pipe)
        with AnswerStream(TerminalReporter(False)) as answer:
            answer.write(round_of("a"))
            assert os.read(reader, 10) == b"a"
    os.close(reader)
    assert terminal.getvalue() == "\n"


def test_a_closed_pipe_is_the_callers_to_handle(attach):
    class Closed(io.StringIO):
        def flush(self):
            raise BrokenPipeError

    attach(stdout=Closed())
    with pytest.raises(BrokenPipeError):
        play(round_of("a"))


@pytest.mark.parametrize("show_text", [True, False])
def test_the_live_line_stands_alone_when_the_text_goes_elsewhere(attach, tmp_path, show_text):
    with (tmp_path / "out").open("w") as file:
        terminal = attach(30, stdout=file)
        with AnswerStream(TerminalReporter(False), show_text=show_text) as answer:
            answer.write(round_of("a\x1b"))
            assert terminal.rows == ["acc 62% 2.6/pass 20.0 tok/s"]
    assert terminal.rows == []
    assert (tmp_path / "out").read_text() == ("a\x1b" if show_text else "")


@pytest.mark.parametrize("quiet", [False, True])
def test_a_piped_run_has_no_escapes_and_never_imports_rich(quiet):
    script = f"""
import sys
from types import SimpleNamespace
from specdec_cli.ui import progress, stream, summary
reporter = progress.TerminalReporter({quiet})
with reporter.task("Reading", 1), stream.AnswerStream(reporter, colour=True) as answer:
    reporter.notice("note")
    answer.write(SimpleNamespace(spans=[("text", "draft", False)], stats=summary.Stats()))
sys.exit("rich" in sys.modules)
"""
    environment = os.environ | {"FORCE_COLOR": "1"}
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=environment, cwd=Path(__file__).parents[1]
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, b"text", b"" if quiet else b"note\n")
