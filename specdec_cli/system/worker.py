"""A thread that runs functions in order."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

_Task = tuple[Callable[[], Any], Future[Any]]


class Worker:
    """Unlike a ThreadPoolExecutor, it still serves other threads once the main one has ended, and after a fork."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._process: int | None = None  # The one in which the thread runs.
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit[T](self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._process != os.getpid():
                self._process, self._tasks = os.getpid(), SimpleQueue()
                self._thread = threading.Thread(target=_serve, args=(self._tasks,), name=self._name, daemon=True)
                self._thread.start()
            self._tasks.put((work, future))
        return future

    def close(self) -> None:
        """Waits for the work that it has."""
        self._tasks.put(None)
        if self._thread:
            self._thread.join()


def _serve(tasks: SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        _run(*task)
        del task  # Or it would keep its objects alive until the next one comes.


def _run[T](work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
