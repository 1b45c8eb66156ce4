"""Runs passes on fewer threads while other programs keep some of the cores busy.

A thread that loses its core in the middle of its work holds up all the others for a whole time slice.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from specdec_cli.llama.placement import threads

WINDOW = 0.08  # Seconds of passes to judge by. The system accounts for CPU time in ticks of up to 10 ms.
MISSING_CORES = 0.3  # Tolerated. Waiting threads spin, so on a quiet machine each uses a whole core.
FIRST_PATIENCE, MOST_PATIENCE = 0.25, 8.0  # Seconds of passes before all the threads may be tried again.
IDLE_TO_RETRY = 0.5  # CPUs. A failed try is slow, so it waits for some to be free.


class Governor:
    def __init__(self, most_threads: int, idle_cpus: Callable[[], float] = threads.idle_cpus) -> None:
        self._idle_cpus = idle_cpus
        self.threads = self._most_threads = most_threads
        self._seconds = self._cpu_seconds = 0.0  # Of this window.
        self._patience = FIRST_PATIENCE
        self._seconds_to_retry = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        started, cpu_started = time.perf_counter(), time.process_time()
        yield
        self.observe(time.perf_counter() - started, time.process_time() - cpu_started)

    def observe(self, seconds: float, cpu_seconds: float) -> None:
        self._seconds += seconds
        self._cpu_seconds += cpu_seconds
        if self._seconds < WINDOW:
            return
        cores = self._cpu_seconds / self._seconds
        self._seconds_to_retry -= self._seconds
        self._seconds = self._cpu_seconds = 0.0
        # A host that takes a share of every core would otherwise cost us more threads in each window.
        is_starved = self.threads > 1 and cores < self.threads - MISSING_CORES
        if is_starved and self.threads < self._most_threads and self._idle_cpus() >= IDLE_TO_RETRY:
            self.threads = self._most_threads if self._seconds_to_retry <= 0 else self.threads
        elif is_starved:
            self.threads = max(1, int(cores + MISSING_CORES))
            self._seconds_to_retry, self._patience = self._patience, min(2 * self._patience, MOST_PATIENCE)
            self._idle_cpus()  # Starts the next reading.
        elif self.threads == self._most_threads:
            self._patience = max(FIRST_PATIENCE, self._patience / 2)
        elif self._seconds_to_retry <= 0 and self._idle_cpus() >= IDLE_TO_RETRY:
            self.threads = self._most_threads


@cache
def governor_for(most_threads: int) -> Governor:
    """The target and the draft share one, as they share the cores."""
    return Governor(most_threads)
