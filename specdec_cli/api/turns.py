"""Which thread runs the models, and whose turn it is."""

import threading
from collections.abc import Callable
from concurrent.futures import wait

from specdec_cli.errors import UsageError
from specdec_cli.system.worker import Worker

CANCEL_CHECK_SECONDS = 0.1

# Every pass of every model runs here. So no signal handler can land inside one, and ggml keeps one team of threads.
_WORKER = Worker("specdec")


def on_worker[T](work: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> T:
    """If the wait is interrupted, as by Ctrl-C, the work is asked to stop and is waited for."""
    future = _WORKER.submit(work)
    try:
        wait([future])
    except BaseException:
        cancel()
        wait([future])
        raise
    return future.result()


class Turn:
    """A model holds one text at a time, so a request has it from its first pass to its last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None

    def refuse_holder(self) -> None:
        if self._holder is threading.current_thread():
            raise UsageError("This thread has a stream of this model open. Finish it, or call its close(), first.")

    def take(self, cancelled: threading.Event) -> bool:
        self.refuse_holder()
        while not cancelled.is_set():
            if self._lock.acquire(timeout=CANCEL_CHECK_SECONDS):
                self.claim()
                return True
        return False

    def claim(self) -> None:
        """An open stream can be handed from thread to thread."""
        self._holder = threading.current_thread()

    def give_back(self) -> None:
        self._holder = None
        self._lock.release()
