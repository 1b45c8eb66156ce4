"""Keeps signals such as Ctrl-C away from code that must not be left halfway."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def _noting(numbers: Iterable[int], arrived: list[int]) -> Iterator[None]:
    """These signals go to `arrived` instead of to their handlers, unless Python could not put a handler back."""
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers only there.
        numbers = ()
    handlers = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def deferred() -> Iterator[None]:
    """Signals that would stop the program arrive when the block has ended."""
    arrived: list[int] = []
    try:
        with _noting(_STOP_SIGNALS, arrived):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)
