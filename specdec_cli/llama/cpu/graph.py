"""ggml's compute graph as numpy records, and a way to have the CPU backend compute other nodes in its place."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specdec_cli.kernels.layouts import TENSOR
from specdec_cli.llama import ggml
from specdec_cli.system import interrupts

Integers = NDArray[np.intp]  # Addresses, too.
Tensors = NDArray[np.void]
Rewrite = Callable[[Integers], Integers]  # From the addresses of a graph's nodes, in order, to those to compute.


@cache
def op_id(name: str) -> int:
    return next(op for op in count() if ggml.op_name(op).decode() == name)


INPUT, COMPUTE = 1, 16  # A tensor's flags. A node without the second is skipped.
NO_OP, MUL_MAT, MUL_MAT_ID = map(op_id, ("NONE", "MUL_MAT", "MUL_MAT_ID"))
SET_ROWS, ATTENTION, CUSTOM = map(op_id, ("SET_ROWS", "FLASH_ATTN_EXT", "CUSTOM"))
VIEWS = [op_id(name) for name in ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")]


class _Graph(ctypes.Structure):
    """ggml_cgraph, from ggml-impl.h."""

    _fields_ = (
        ("size", c_int),
        ("n_nodes", c_int),
        ("n_leafs", c_int),
        ("nodes", c_void_p),
        ("bookkeeping", c_void_p * 7),
        ("order", c_int),
        ("uid", c_uint64),
    )


class _Backend(ctypes.Structure):
    """ggml_backend, from ggml-backend-impl.h."""

    _fields_ = (("earlier", c_void_p * 13), ("graph_compute", c_void_p), ("later", c_void_p * 3), ("device", c_void_p))


_Compute = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
_FAILED = -1


def memory(address: int, size: int) -> NDArray[np.uint8]:
    return _array(data=(address, False), shape=(size,), typestr="|u1")


def _array(**interface: object) -> NDArray[Any]:
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3}))


def read_tensors(addresses: Integers) -> Tensors:
    """Copies the tensors at these addresses. The memory between them may be unmapped, and is not read."""
    if not len(addresses):
        return np.empty(0, TENSOR)
    lowest, highest = int(addresses.min()), int(addresses.max())
    at_every_byte = _array(
        data=(lowest, True), shape=(highest - lowest + 1,), strides=(1,), typestr=f"|V{TENSOR.itemsize}"
    )
    tensors: Tensors = at_every_byte[addresses - lowest].view(TENSOR)
    return tensors


def addresses_of(tensors: Tensors) -> Integers:
    return tensors.ctypes.data + TENSOR.itemsize * np.arange(len(tensors), dtype=np.intp)


def can_rewrite(backend: int) -> bool:
    """Whether this build lays a backend out as `_Backend` does."""
    return bool(_Backend.from_address(backend).device == ggml.backend_device(backend))


@dataclass
class _Pass:
    """What a `Rewriter` shares with its callback, which must not keep it alive."""

    rewrites: Sequence[Rewrite] = ()
    error: Exception | None = None
    # The nodes to compute, by their graph's id. A pass is several graphs if other backends take parts of it,
    # and llama.cpp runs the same ones again while the shape of its passes stays the same.
    nodes: dict[int, Integers] = field(default_factory=dict)
    is_first_graph: bool = True


class Rewriter:
    def __init__(self, backend: int) -> None:
        self._backend = _Backend.from_address(backend)
        self._own_address = self._backend.graph_compute
        self._pass = _Pass()
        self._callback = _Compute(partial(_compute, self._pass, _Compute(self._own_address)))

    def forget(self) -> None:
        """Have the next graph rewritten, even if it is the last one again."""
        self._pass.nodes.clear()

    @contextmanager
    def applying(self, rewrites: Sequence[Rewrite]) -> Iterator[None]:
        """No exception may leave the callback: llama.cpp would get a random status, and crash. It is raised here.

        Signals wait too, since Python would run their handlers on entering the callback, outside any `try`.
        """
        with interrupts.deferred():
            if rewrites != self._pass.rewrites:
                self.forget()
            self._pass.rewrites, self._pass.error, self._pass.is_first_graph = rewrites, None, True
            self._backend.graph_compute = ctypes.cast(self._callback, c_void_p)
            try:
                yield
            finally:
                self._backend.graph_compute = self._own_address
                if self._pass.error:
                    raise self._pass.error


def _compute(current: _Pass, own_compute: Callable[[int, int], int], backend: int, address: int) -> int:
    try:
        graph = _Graph.from_buffer_copy(_Graph.from_address(address))
        if (nodes := current.nodes.get(graph.uid)) is None or not graph.uid:
            if current.is_first_graph:
                current.nodes.clear()
            nodes = memory(graph.nodes, graph.n_nodes * ctypes.sizeof(c_void_p)).view(np.intp)
            for rewrite in current.rewrites:
                nodes = rewrite(nodes)
            current.nodes[graph.uid] = nodes
        current.is_first_graph = False
        graph.n_nodes, graph.nodes = len(nodes), nodes.ctypes.data
        return own_compute(backend, ctypes.addressof(graph))
    except Exception as error:
        current.error = error
        return _FAILED
