"""How slow work tells the user about itself without printing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


class Reporter:
    """Reports nothing. The terminal's reporter overrides every method."""

    is_heard = False

    def notice(self, message: str) -> None:
        """A line that stays, in a log as well as on a terminal."""

    def last_words(self, message: str) -> None:
        """Why llama.cpp is ending the process, where no exception can be raised. Any thread may call it."""
        print(f"specdec: {message}", file=sys.stderr, flush=True)

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        """A progress bar, on a terminal only. Call the yielded function with each amount done."""
        yield lambda amount: None


class CheckingReporter(Reporter):
    """Calls `check` at each step of a task: a safe place to stop the work, by raising."""

    def __init__(self, reporter: Reporter, check: Callable[[], None]) -> None:
        self._reporter = reporter
        self._check = check

    def notice(self, message: str) -> None:
        self._reporter.notice(message)

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        with self._reporter.task(label, total) as advance:

            def advance_and_check(amount: float) -> None:
                advance(amount)
                self._check()

            yield advance_and_check
