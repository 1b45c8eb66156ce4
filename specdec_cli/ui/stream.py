"""Sends each round's text where it belongs: the answer to stdout, and thinking and live figures to stderr."""

import os
import stat
import sys
from contextlib import ExitStack, suppress
from time import monotonic, sleep
from typing import TYPE_CHECKING, TextIO

from specdec_cli.decoding.stats import Stats
from specdec_cli.errors import InvalidAnswer
from specdec_cli.ui.console import (
    end_line_before_next_note,
    is_terminal,
    printable,
    send,
    takes_colour,
    takes_escapes,
    terminal_width,
)
from specdec_cli.ui.progress import REDRAW_SECONDS, TerminalReporter
from specdec_cli.ui.screen import DIM, LiveScreen, Piece, Screen
from specdec_cli.ui.summary import figure, print_summary
from specdec_cli.ui.wrapping import WordWrapper

if TYPE_CHECKING:
    from specdec_cli import Piece as AnswerPiece
    from specdec_cli import Result, Stream

# Green, cyan and magenta. The target's own tokens keep the terminal's colour.
_SOURCE_STYLES = {"draft": "32", "lookup": "36", "grammar": "35"}
_READER_SECONDS = 0.05  # For the program behind a pipe to print the last token.


def show_answer(stream: Stream, reporter: TerminalReporter, show_text: bool = True, colour: bool = False) -> Result:
    """Ctrl-C passes on, after a summary of what was written."""
    try:
        with stream, suppress(InvalidAnswer), AnswerStream(reporter, show_text=show_text, colour=colour) as shown:
            for piece in stream:
                shown.write(piece)
    except KeyboardInterrupt:
        if stream.result.token_ids and not reporter.quiet:
            print_summary(stream.result.stats, None)
        raise
    return stream.result


class _Channel:
    """Makes one stream's text safe to show, wherever the tokens happen to split it."""

    def __init__(self, stream: TextIO, wraps_words: bool) -> None:
        self._wrapper = WordWrapper() if wraps_words and is_terminal(stream) else None
        self._stream = stream
        self._takes_colour = takes_colour(stream)
        self._carriage_return = ""  # Held back, as it may be half of a CRLF.
        self._mid_line = False

    def add(self, text: str, style: str) -> list[Piece]:
        text = self._carriage_return + text
        self._carriage_return = "\r" if text.endswith("\r") else ""
        if not (text := printable(text.removesuffix("\r"))):
            return []
        self._mid_line = not text.endswith("\n")
        style = style if self._takes_colour else ""
        parts = self._wrapper.add(text, style, terminal_width(self._stream)) if self._wrapper else [(text, style)]
        return [Piece(self._stream, *part) for part in parts]

    def end_line(self) -> list[Piece]:
        if not (self._mid_line or self._carriage_return):
            return []
        text = printable(self._carriage_return) + "\n"
        self._carriage_return, self._mid_line = "", False
        parts = self._wrapper.add(text, "", terminal_width(self._stream)) if self._wrapper else [(text, "")]
        return [Piece(self._stream, *part) for part in parts]


class AnswerStream:
    def __init__(
        self, reporter: TerminalReporter, *, show_text: bool = True, colour: bool = False, wraps_words: bool = False
    ) -> None:
        self._reporter = reporter
        self._show_text = show_text
        self._styles = _SOURCE_STYLES if colour else {}
        self._answer = _Channel(sys.stdout, wraps_words) if is_terminal(sys.stdout) else None
        self._thinking = _Channel(sys.stderr, wraps_words)
        self._screen: Screen | None = None
        self._cleanup = ExitStack()
        self._next_status = 0.0
        self._left_line_open = False

    def __enter__(self) -> AnswerStream:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._left_line_open &= error_type is not BrokenPipeError
            self._cleanup.close()
        except OSError:
            if error_type is None:  # Otherwise the first failure is the one to report.
                raise

    def write(self, round: AnswerPiece) -> None:
        screen = self._screen or self._take_terminal()
        pieces: list[Piece] = []
        verbatim = ""
        for text, source, thinking in round.spans if self._show_text else ():
            if thinking:
                if not self._reporter.quiet:
                    pieces += self._thinking.add(text, DIM)
            elif text:
                pieces += self._thinking.end_line()
                if self._answer:
                    pieces += self._answer.add(text, self._styles.get(source, ""))
                else:
                    verbatim += text
        screen.write(pieces)
        send(sys.stdout, verbatim)
        if verbatim:
            self._left_line_open = not verbatim.endswith("\n")
        if (now := monotonic()) >= self._next_status:
            self._next_status = now + REDRAW_SECONDS
            screen.show_status(*_status_forms(round.stats))

    def _take_terminal(self) -> Screen:
        """Not before the first round, so that the prompt still gets its progress bar."""
        self._cleanup.enter_context(self._reporter.standing_aside(self._show_task))
        self._screen = screen = LiveScreen(sys.stderr) if self._has_live_line() else Screen()
        self._cleanup.callback(self._finish, screen)
        return screen

    def _has_live_line(self) -> bool:
        if self._reporter.quiet or not takes_escapes(sys.stderr):
            return False
        return not self._show_text or self._answer is not None or not _has_reader(sys.stdout)

    def _show_task(self, words: str) -> None:
        if self._screen:
            # The status is cut by counting characters, so each must be one cell wide.
            self._screen.show_status(" ".join(printable(words).split()).encode("ascii", "replace").decode())
            self._next_status = 0.0

    def _finish(self, screen: Screen) -> None:
        screen.close()
        screen.write(self._thinking.end_line() + (self._answer.end_line() if self._answer else []))
        if self._left_line_open:
            end_line_before_next_note()
        if self._left_line_open and not self._reporter.quiet and is_terminal(sys.stderr) and _has_reader(sys.stdout):
            sleep(_READER_SECONDS)
            send(sys.stderr, "\n")  # Behind `| tee`, the summary would carry on the answer's last line.


def _has_reader(stream: TextIO | None) -> bool:
    """Whether another program may be printing what we write, on the terminal that we would draw on."""
    try:
        mode = os.fstat(stream.fileno()).st_mode if stream else 0
    except OSError:
        return True
    return not (stat.S_ISREG(mode) or stat.S_ISCHR(mode))


def _status_forms(stats: Stats) -> tuple[str, ...]:
    rate, per_pass, speed = figure(stats.acceptance_rate, ".0%"), stats.tokens_per_pass, stats.tokens_per_second
    return (
        f"guesses accepted {rate} | {figure(per_pass, '.2f')} tokens per target pass | {figure(speed, '.1f')} tokens/s",
        f"accepted {rate} | {figure(per_pass, '.2f')} tok/pass | {figure(speed, '.1f')} tok/s",
        f"acc {rate} {figure(per_pass, '.1f')}/pass {figure(speed, '.1f')} tok/s",
    )
