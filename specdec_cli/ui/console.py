"""What each standard stream can show, and how to put untrusted text on it."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import Console

# Surrogates stand for the bytes of a file name or an argument that is not UTF-8, and cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out every control character but newline and tab, so that text cannot drive the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def print_error(message: str) -> None:
    print_note(f"specdec: {message}")


def print_note(message: str) -> None:
    send(sys.stderr, _line_break.take() + printable(message) + "\n")


class _LineBreak:
    """Owed to stderr, after an answer that ended in mid-line in the same pipe or file."""

    text = ""

    def take(self) -> str:
        text, self.text = self.text, ""
        return text


_line_break = _LineBreak()


def end_line_before_next_note() -> None:
    """If stdout and stderr are one pipe or file. Without a note, the answer stays exactly as it is."""
    with suppress(OSError):
        if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            _line_break.text = "\n"


def send(stream: TextIO | None, text: str) -> None:
    """Write and flush. A standard stream is None when the shell closed it. Only stdout's reader can end a run."""
    if stream is None or not text:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        if stream is not sys.stderr:
            raise
        discard(stream)


def discard(stream: TextIO) -> None:
    """Python would try the unwritten rest again as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """For a report after which a command still has a file to save or a failure to raise."""
    try:
        yield
    except BrokenPipeError:
        discard(sys.stdout)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def takes_escapes(stream: TextIO | None) -> bool:
    return is_terminal(stream) and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def takes_colour(stream: TextIO | None) -> bool:
    return takes_escapes(stream) and not os.environ.get("NO_COLOR")


def terminal_width(stream: TextIO) -> int:
    """The terminal's own word comes first, because COLUMNS goes stale when the window is resized."""
    try:
        if width := os.get_terminal_size(stream.fileno()).columns:
            return width
    except OSError:
        pass
    columns = os.environ.get("COLUMNS", "")
    return (int(columns) if columns.isdecimal() else 0) or 80


def make_console(stderr: bool = False) -> Console:
    from rich.console import Console  # Slow to import, and most runs never need it.

    class PipeConsole(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with status 1.

    stream = sys.stderr if stderr else sys.stdout
    return PipeConsole(
        stderr=stderr,
        # Stated outright, or FORCE_COLOR and TTY_COMPATIBLE would put escape codes in a pipe.
        force_terminal=takes_escapes(stream),
        force_interactive=takes_escapes(stream),
        color_system="auto" if takes_colour(stream) else None,
        # Left alone, rich measures whichever of stdin, stdout and stderr is a terminal first.
        width=terminal_width(stream) if is_terminal(stream) else None,
        markup=False,
        emoji=False,
        highlight=False,
    )
