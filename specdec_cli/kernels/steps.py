"""How a kernel defines the two functions of a step. `layouts.STEP` says when each is called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from specdec_cli.kernels.language import I64, Value, function
from specdec_cli.kernels.layouts import STEP, WORKSPACE, Struct, Tensor


class Call:
    def __init__(self, step: Value, workspace: Value) -> None:
        self.step, self.workspace = Struct(STEP, step), Struct(WORKSPACE, workspace)
        self.node = Tensor(self.step["node"])


@contextmanager
def begin(module: Any, name: str) -> Iterator[tuple[Call, Value]]:
    """Also yields the number of threads."""
    with function(module, f"{name}_begin", I64, I64, I64) as (step, workspace, threads):
        yield Call(step, workspace), threads


@contextmanager
def work(module: Any, name: str) -> Iterator[tuple[Call, Value, Value]]:
    """Also yields the item, and the address of the thread's own scratch memory."""
    with function(module, f"{name}_work", I64, I64, I64, I64) as (step, workspace, item, scratch):
        yield Call(step, workspace), item, scratch


def share(total: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """The start and the end of one of nearly equal parts."""
    return total * part // parts, total * (part + 1) // parts
