"""Loads llama.cpp once, and keeps its log off the terminal and at hand for error messages."""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from specdec_cli.errors import SpecdecError

os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # Otherwise an abort tries to attach a debugger.

REINSTALL = "pip install --force-reinstall --no-cache-dir --no-deps llama-cpp-python==0.3.38"

try:
    import llama_cpp
except (ImportError, OSError, RuntimeError, AttributeError) as error:
    if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
        raise KeyboardInterrupt from None
    raise SpecdecError(f"llama.cpp did not load ({error}). Rebuild it: {REINSTALL}") from error

__all__ = ["REINSTALL", "is_out_of_memory", "listeners", "listening", "llama_cpp", "take_errors"]

_ERROR_LEVEL = 4  # From ggml.h; the binding's own table is out of date.
_errors: deque[str] = deque(maxlen=8)
listeners: list[Callable[[str], object]] = []  # Each is given the whole log.


def _record(level: int, text: bytes, _user_data: ctypes.c_void_p) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())
    for listener in listeners:
        listener(text.decode(errors="replace"))


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def take_errors() -> str:
    """llama.cpp's own reason for the latest failure. Its first message is the cause, and the rest repeat it."""
    reason = _errors[0].split(": ", 1)[-1] if _errors else "no reason given"
    _errors.clear()
    return reason.rstrip(".")


def is_out_of_memory(reason: str) -> bool:
    return "alloc" in reason.lower() or "out of memory" in reason.lower()


_log_callback = llama_cpp.llama_log_callback(_record)  # Must outlive every native call.
llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p())
llama_cpp.llama_backend_init()
