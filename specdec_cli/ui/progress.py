"""Notices and progress on stderr."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from specdec_cli.reporting import Advance, Reporter
from specdec_cli.ui.console import print_error, print_note, send, takes_escapes

if TYPE_CHECKING:
    from specdec_cli.ui.bars import Bars

APPEAR_SECONDS = 0.3
REDRAW_SECONDS = 0.1


@dataclass(eq=False)
class _Task:
    label: str
    total: float
    started: float
    done: float = 0.0
    slow: bool = False

    @property
    def fraction(self) -> float:
        """Short of 100% while the task runs, since totals are approximate."""
        return min(max(self.done / self.total, 0.0), 0.99) if self.total > 0 else 0.0

    @property
    def seconds_left(self) -> float | None:
        return (monotonic() - self.started) * (1 / self.fraction - 1) if self.fraction else None


class TerminalReporter(Reporter):
    def __init__(self, quiet: bool) -> None:
        self.quiet, self.is_heard = quiet, not quiet
        self._lock = threading.RLock()
        self._tasks: list[_Task] = []
        self._bars: Bars | None = None
        self._next_draw = 0.0
        self._show_in_answer: Callable[[str], None] | None = None
        self._postponed: list[str] = []

    def notice(self, message: str) -> None:
        if self.quiet:
            return
        with self._lock:
            if self._show_in_answer:
                self._postponed.append(message)
                return
            self._erase()
            print_note(message)
            self._draw()

    def last_words(self, message: str) -> None:
        with self._lock:
            self._erase()
            send(sys.stderr, "\n" if self._show_in_answer else "")
            print_error(message)

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        if self.quiet or not takes_escapes(sys.stderr):
            yield lambda amount: None
            return
        task = _Task(label, total, monotonic())
        # A timer, because the first step of a long prompt can itself take many seconds.
        timer = threading.Timer(APPEAR_SECONDS, self._reveal, [task])
        timer.daemon = True
        try:
            with self._lock:
                self._tasks.append(task)
            timer.start()
            yield lambda amount: self._advance(task, amount)
        finally:
            timer.cancel()
            with self._lock:
                self._tasks = [other for other in self._tasks if other is not task]
                if task.slow:
                    self._draw()

    @contextmanager
    def standing_aside(self, show_task: Callable[[str], None]) -> Iterator[None]:
        """Leave the terminal to an answer. Notices wait for its end, and a slow task becomes a few words."""
        try:
            with self._lock:
                self._erase()
                self._show_in_answer = show_task
            yield
        finally:
            with self._lock:
                self._show_in_answer = None
                while self._postponed:
                    print_note(self._postponed.pop(0))
                self._draw()

    def _reveal(self, task: _Task) -> None:
        with self._lock:
            if task in self._tasks:
                task.slow = True
                self._draw()

    def _advance(self, task: _Task, amount: float) -> None:
        with self._lock:
            task.done += amount
            if task.slow and monotonic() >= self._next_draw:
                self._draw()

    def _draw(self) -> None:
        self._next_draw = monotonic() + REDRAW_SECONDS
        tasks = [task for task in self._tasks if task.slow]
        if self._show_in_answer:
            if tasks:
                self._show_in_answer(f"{tasks[-1].label} {tasks[-1].fraction:.0%}")
        elif tasks:
            from specdec_cli.ui.bars import Bars

            self._bars = self._bars or Bars()
            self._bars.draw((task.label, task.fraction, task.seconds_left) for task in tasks)
        else:
            self._erase()

    def _erase(self) -> None:
        if self._bars:
            self._bars.erase()
            self._bars = None
