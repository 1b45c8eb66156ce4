"""ggml's compute graph as numpy records, and a way to have the CPU backend compute other nodes in its place."""

import ctypes
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int, c_uint64, c_void_p
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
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
        ("view", np.intp, 2),
        ("data", np.intp),
        ("name", "S64"),
        ("extra", np.intp),  # Set for weights that were repacked.
        ("padding", "S8"),
    ],
    align=True,
)
COMPUTE = 16  # A node without this flag is skipped.
NO_OP, COPY, CONCAT, PRODUCT = (
    next(op for op in count() if ggml.op_name(op) == name) for name in (b"NONE", b"DUP", b"CONCAT", b"MUL_MAT")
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
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def read_tensors(addresses: Integers) -> Tensors:
    """Copies. Nothing that lies between them is touched."""
    lowest = int(addresses.min())
    memory = _memory(lowest, int(addresses.max()) - lowest + TENSOR.itemsize)
    tensors: Tensors = sliding_window_view(memory, TENSOR.itemsize)[addresses - lowest].view(TENSOR)[:, 0]
    return tensors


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


class Rewriter:
    def __init__(self, backend: int, rewrite: Rewrite) -> None:
        self._backend = _Backend.from_address(backend)
        self._own_address = self._backend.graph_compute
        self._errors: list[Exception] = []
        self._callback = _Compute(partial(_compute, rewrite, _Compute(self._own_address), self._errors))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """No exception may leave the callback: llama.cpp would get a random status, and crash. It is raised here.

        Signals wait too, since Python would run their handlers on entering the callback, outside any `try`.
        """
        self._errors.clear()
        arrived: list[int] = []
        try:
            with interrupts.noting(_STOP_SIGNALS, arrived):
                self._backend.graph_compute = ctypes.cast(self._callback, c_void_p)
                try:
                    yield
                finally:
                    self._backend.graph_compute = self._own_address
        finally:
            for number in arrived:
                signal.raise_signal(number)
            if self._errors:
                raise self._errors[0]


def _compute(
    rewrite: Rewrite, own_compute: Callable[[int, int], int], errors: list[Exception], backend: int, address: int
) -> int:
    try:
        graph = _Graph.from_buffer_copy(_Graph.from_address(address))
        nodes = rewrite(_memory(graph.nodes, graph.n_nodes * ctypes.sizeof(c_void_p)).view(np.intp))
        graph.n_nodes, graph.nodes = len(nodes), nodes.ctypes.data
        return own_compute(backend, ctypes.addressof(graph))
    except Exception as error:
        errors.append(error)
        return _FAILED


def _memory(address: int, size: int) -> NDArray[np.uint8]:
    interface = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
