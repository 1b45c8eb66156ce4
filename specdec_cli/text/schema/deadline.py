"""A time limit for one thread's work. A short schema can ask for endless matching or validating."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SECONDS = 10

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    token = _deadline.set(time.monotonic() + SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    """Raises TimeoutError when there are none."""
    deadline = _deadline.get()
    left = SECONDS if deadline is None else deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left
