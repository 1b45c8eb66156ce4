"""An emulated terminal to put the standard streams on, and rounds to show on it."""

import io
import sys
import threading

import pyte
import pytest

from specdec_cli import Piece
from specdec_cli.decoding.output import Span
from specdec_cli.decoding.stats import Stats
from specdec_cli.ui import progress
from specdec_cli.ui.progress import TerminalReporter
from specdec_cli.ui.stream import AnswerStream

STATS = Stats("auto", 30, 0, 41, target_passes=16, drafted=40, accepted=25, prefill_seconds=0.5, decode_seconds=2.0)
HOSTILE = "[bold]a[/bold] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m <|im_end|>\r\nb\rc"


class Terminal(io.StringIO):
    def __init__(self, width, height=6):
        super().__init__()
        self.screen = pyte.HistoryScreen(width, height, history=10_000)
        self.parser = pyte.Stream(self.screen)
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self.changed:
            self.parser.feed(text.replace("\n", "\r\n"))
            self.changed.notify_all()
            return super().write(text)

    @property
    def rows(self):
        """The scrollback and the screen, without the blank rows at the end."""
        screen = self.screen
        lines = [*screen.history.top, *(screen.buffer[y] for y in range(screen.lines))]
        text = "\n".join("".join(line[x].data for x in range(screen.columns)).rstrip() for line in lines)
        return text.rstrip().splitlines()

    def shows(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: any(text in row for row in self.rows), timeout=30)


@pytest.fixture(name="attach")
def attach_fixture(monkeypatch):
    """Puts stdout and stderr on one new terminal, unless given other streams."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(progress, "APPEAR_SECONDS", 0)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)

    def attach(width=80, **streams):
        terminal = Terminal(width)
        monkeypatch.setenv("COLUMNS", str(width))
        for name in ("stdout", "stderr"):
            monkeypatch.setattr(sys, name, streams.get(name, terminal))
        return terminal

    return attach


def round_of(*spans, stats=STATS):
    return Piece([], [Span(span, "target") if isinstance(span, str) else span for span in spans], stats)


def play(*rounds, quiet=False, **options):
    with AnswerStream(TerminalReporter(quiet), **options) as answer:
        for each in rounds:
            answer.write(each)
