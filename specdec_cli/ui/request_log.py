"""A line of figures for each request that the server gets. It never holds a prompt or an answer."""

import sys
import threading
import traceback
from time import monotonic, strftime
from typing import TYPE_CHECKING

from specdec_cli.errors import SpecdecError
from specdec_cli.ui.console import print_note, send, takes_escapes, terminal_width
from specdec_cli.ui.progress import REDRAW_SECONDS, TerminalReporter
from specdec_cli.ui.summary import brief_figures

if TYPE_CHECKING:
    from specdec_cli import Piece, Result

_CLEAR_ROW = "\r\x1b[K"


class RequestLog:
    def __init__(self, reporter: TerminalReporter) -> None:
        self._reporter = reporter
        self._is_live = not reporter.quiet and takes_escapes(sys.stderr)
        self._lock = threading.Lock()
        self._next_draw = 0.0

    def running(self, piece: Piece, waiting: int) -> None:
        if self._is_live and monotonic() >= self._next_draw:
            self._next_draw = monotonic() + REDRAW_SECONDS
            line = brief_figures(piece.stats) + (f", {waiting} waiting" if waiting else "")
            with self._lock:
                send(sys.stderr, _CLEAR_ROW + line[: terminal_width(sys.stderr) - 1] + "\r")

    def ended(self, endpoint: str, result: Result, error: BaseException | None) -> None:
        # An error's message can quote the request or the answer.
        outcome = f"failed ({type(error).__name__})" if error else result.finish_reason or "cancelled"
        self._write(f"{endpoint} {outcome}" + (f": {brief_figures(result.stats)}" if result.token_ids else ""))
        if error and not isinstance(error, SpecdecError):
            print_note("".join(traceback.format_tb(error.__traceback__)))

    def refused(self, endpoint: str, status: int) -> None:
        self._write(f"{endpoint} refused with status {status}")

    def _write(self, line: str) -> None:
        with self._lock:
            send(sys.stderr, _CLEAR_ROW * self._is_live)
            self._reporter.notice(f"{strftime('%H:%M:%S')} {line}")
