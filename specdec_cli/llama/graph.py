"""ggml's compute graph as numpy records, and a way to have the CPU backend compute other nodes in its place."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specdec_cli import interrupts
from specdec_cli.llama import ggml

Integers = NDArray[np.intp]  # Addresses, too.
Tensors = NDArray[np.void]
Rewrite = Callable[[Integers], Integers]  # From the addresses of a graph's nodes, in order, to those to compute.

# ggml_tensor, from ggml.h. `ne` is the shape and `nb` the strides in bytes, both innermost first.
TENSOR = np.dtype(
    [
        ("type", np.intc),
        ("buffer", np.intp),
        ("ne", np.int64, 4),
        ("nb", np.intp, 4),
        ("op", np.intc),
        ("op_params", np.int32, 16),
        ("flags", np.int32),
        ("src", np.intp, 10),
        ("view_of", np.intp),  # The tensor that owns the memory, or else 0.
        ("view_offset", np.intp),
        ("data", np.intp),
        ("name", "S64"),
        ("extra", np.intp),  # Set for weights that were repacked.
        ("padding", "S8"),
    ],
    align=True,
)
COMPUTE = 16  # A node without this flag is skipped.
NO_OP, COPY, CONCAT, PRODUCT, SET_ROWS, ATTENTION, *VIEWS = (
    next(op for op in count() if ggml.op_name(op) == name)
    for name in b"NONE DUP CONCAT MUL_MAT SET_ROWS FLASH_ATTN_EXT VIEW RESHAPE PERMUTE TRANSPOSE".split()
)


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
    """Copies. Nothing that lies between them is touched."""
    if not len(addresses):
        return np.empty(0, TENSOR)
    lowest, highest = int(addresses.min()), int(addresses.max())
    at_every_byte = _array(
        data=(lowest, True), shape=(highest - lowest + 1,), strides=(1,), typestr=f"|V{TENSOR.itemsize}"
    )
    return at_every_byte[addresses - lowest].view(TENSOR)


def new_tensors(
    kind: ArrayLike,
    data: Integers,
    shape: tuple[ArrayLike, ...],
    strides: tuple[ArrayLike, ...],
    op: int = NO_OP,
    *sources: Tensors,
) -> Tensors:
    """One of three dimensions for each address in `data`. The caller must keep the `sources` alive."""
    tensors = np.zeros(len(data), TENSOR)
    tensors["type"], tensors["data"], tensors["op"], tensors["flags"] = kind, data, op, COMPUTE
    for axis in range(3):
        tensors["ne"][:, axis], tensors["nb"][:, axis] = shape[axis], strides[axis]
    tensors["ne"][:, 3], tensors["nb"][:, 3] = 1, tensors["ne"][:, 2] * tensors["nb"][:, 2]
    for index, source in enumerate(sources):
        tensors["src"][:, index] = addresses_of(source)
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
    graph_id: int | None = None  # llama.cpp runs the same graph again while the shape of its passes stays the same.
    nodes: Integers = field(default_factory=lambda: np.empty(0, np.intp))


class Rewriter:
    def __init__(self, backend: int) -> None:
        self._backend = _Backend.from_address(backend)
        self._own_address = self._backend.graph_compute
        self._pass = _Pass()
        self._callback = _Compute(partial(_compute, self._pass, _Compute(self._own_address)))

    def forget(self) -> None:
        """Have the next graph rewritten, even if it is the last one again."""
        self._pass.graph_id = None

    @contextmanager
    def applying(self, rewrites: Sequence[Rewrite]) -> Iterator[None]:
        """No exception may leave the callback: llama.cpp would get a random status, and crash. It is raised here.

        Signals wait too, since Python would run their handlers on entering the callback, outside any `try`.
        """
        with interrupts.deferred():
            if rewrites != self._pass.rewrites:
                self.forget()
            self._pass.rewrites, self._pass.error = rewrites, None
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
        if not graph.uid or graph.uid != current.graph_id:
            current.graph_id = None
            current.nodes = memory(graph.nodes, graph.n_nodes * ctypes.sizeof(c_void_p)).view(np.intp)
            for rewrite in current.rewrites:
                current.nodes = rewrite(current.nodes)
            current.graph_id = graph.uid
        graph.n_nodes, graph.nodes = len(current.nodes), current.nodes.ctypes.data
        return own_compute(backend, ctypes.addressof(graph))
    except Exception as error:
        current.error = error
        return _FAILED
