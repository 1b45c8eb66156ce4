"""Lists of steps, and the memory that they work in, as Python lays them out for the scheduler."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.kernels.compiler import Symbols
from specdec_cli.kernels.float_panels import LongRowPanel
from specdec_cli.kernels.language import CACHE_LINE
from specdec_cli.kernels.layouts import GROUP, PROGRAM, STEP, WORKSPACE
from specdec_cli.kernels.scheduler import QUEUE_BYTES

Allocate = Callable[[int], NDArray[np.uint8]]  # Gives this many bytes of zeros.


def allocate_aligned(size: int) -> NDArray[np.uint8]:
    """Pages that are never written take no memory, so sizes may be generous."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


class Step(NamedTuple):
    begin: int
    work: int
    node: int
    argument: int = 0
    weights: tuple[int, int] = (0, 0)  # The address and size of what it reads from end to end, if anything.

    @classmethod
    def of(cls, symbols: Symbols, name: str, node: int) -> Step:
        return cls(symbols(f"{name}_begin"), symbols(f"{name}_work"), node)


class Workspace:
    def __init__(self, threads: int, allocate: Allocate = allocate_aligned) -> None:
        self.allocate = allocate
        self._threads = threads
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self.record = allocate(WORKSPACE.itemsize).view(WORKSPACE)
        self._grow("queues", threads * QUEUE_BYTES)
        if sys.platform != "win32":
            self.record["yield_cpu"] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value

    def reserve_scratch(self, size: int) -> None:
        size = max(size + -size % CACHE_LINE, int(self.record["scratch_bytes"][0]))
        self._grow("scratch", self._threads * size)
        self.record["scratch_bytes"] = size

    def reserve_products(self, rows: int, values: int, matrices: int) -> None:
        """For products of at most this many output rows, input values in all, and matrices."""
        self._grow("inputs", 4 * values + LongRowPanel.record_bytes * rows)  # No record is larger, or less dense.
        self._grow("sorted_rows", 8 * rows)
        self._grow("groups", GROUP.itemsize * (matrices + 1))
        self.reserve_scratch(2 * CACHE_LINE * rows)  # A tile's sums.

    def _grow(self, name: str, size: int) -> None:
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = self.allocate(size)
            self.record[name] = self._buffers[name].ctypes.data


class Program:
    def __init__(self, steps: Sequence[Step], workspace: Workspace) -> None:
        rows, next_weights = [], (0, 0)
        for step in reversed(steps):
            rows.append((step.begin, step.work, step.node, step.argument, 0, 0, *next_weights))
            next_weights = step.weights if step.weights[1] else next_weights
        self._steps = workspace.allocate(len(steps) * STEP.itemsize).view(STEP)
        self._steps[:] = rows[::-1]
        self._workspace = workspace
        self._record = workspace.allocate(PROGRAM.itemsize).view(PROGRAM)
        self._record["first_step"] = self._steps.ctypes.data
        self._record["end_step"] = self._steps.ctypes.data + self._steps.nbytes
        self._record["workspace"] = workspace.record.ctypes.data
        self.address: int = self._record.ctypes.data
