"""Random problems for the kernels, with answers from numpy and gguf. A kernel must get one right before it is used."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from specdec_cli.kernels import attention
from specdec_cli.kernels.compiler import Symbols
from specdec_cli.kernels.formats import FORMATS, FloatFormat
from specdec_cli.kernels.layouts import TENSOR
from specdec_cli.kernels.program import Program, Step, Workspace

Floats = NDArray[np.floating]
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)


def random_weights(type_id: int, shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[np.uint8]:
    """As a file stores them. Quantised blocks are random bytes, so that every bit of the format is tried."""
    format, kind = FORMATS[type_id], gguf.GGMLQuantizationType(type_id)
    if isinstance(format, FloatFormat):
        return gguf.quantize(generator.standard_normal(shape, np.float32), kind).view(np.uint8)
    needed = int(np.prod(shape)) // format.block_values
    blocks = generator.integers(0, 256, (8 * needed + 64, format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return generator.choice(blocks[(sizes > 0.01) & (sizes < 100)], needed).reshape(*shape[:-1], -1)


def dequantize(type_id: int, stored: NDArray[np.uint8]) -> Floats:
    return gguf.dequantize(stored, gguf.GGMLQuantizationType(type_id)).astype(np.float64)


class Example:
    """A node, its sources and the steps that compute it, all in the workspace's memory."""

    step_names: Sequence[str]
    expected: Floats
    tolerance: Floats | float

    def __init__(self, workspace: Workspace, shape: tuple[int, ...]) -> None:
        self._workspace = workspace
        self._kept_alive: list[NDArray[Any]] = []
        self.node = self._tensor(np.full(shape, np.nan, np.float32))
        self.output: Floats = self._kept_alive[-2]

    def program(self, kernel: Symbols) -> Program:
        steps = [Step.of(kernel, name, self.node.ctypes.data) for name in self.step_names]
        return Program(steps, self._workspace)

    def run(self, scheduler: Symbols, kernel: Symbols, threads: int = 1) -> Floats:
        program, run = self.program(kernel), _Run(scheduler("run"))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda thread: run(None, thread, threads, program.address), range(threads)))
        return self.output

    @property
    def is_right(self) -> bool:
        return bool(np.all(np.abs(self.output - self.expected) <= self.tolerance))

    def _add_source(self, index: int, values: NDArray[Any] | None, type_id: int | None = None) -> None:
        """With a type, the values are its stored bytes."""
        if values is not None:
            self.node["src"][0, index] = (tensor := self._tensor(values)).ctypes.data
            if type_id is not None:
                tensor["ne"][0, 0] = values.shape[-1] // FORMATS[type_id].block_bytes * FORMATS[type_id].block_values

    def _tensor(self, values: NDArray[Any]) -> NDArray[np.void]:
        copy = self._workspace.allocate(values.nbytes).view(values.dtype).reshape(values.shape)
        copy[...] = values
        tensor, padded = self._workspace.allocate(TENSOR.itemsize).view(TENSOR), copy[(None,) * (4 - copy.ndim)]
        tensor["ne"], tensor["nb"], tensor["data"] = padded.shape[::-1], padded.strides[::-1], copy.ctypes.data
        self._kept_alive += [copy, tensor]
        return tensor


class Product(Example):
    step_names = ("encode", "multiply")

    def __init__(
        self,
        workspace: Workspace,
        type_id: int,
        weights: NDArray[np.uint8],
        inputs: NDArray[np.float32],
        experts: NDArray[np.int32] | None = None,
    ) -> None:
        """weights[matrix, row], inputs[outer, inner] and experts[outer, inner]. Inputs are repeated to fit."""
        in_turn = np.arange(len(inputs))[:, None] * len(weights) // len(inputs)
        chosen: NDArray[np.integer] = np.broadcast_to(in_turn, inputs.shape[:2]) if experts is None else experts
        super().__init__(workspace, (*chosen.shape, weights.shape[1]))
        self._add_source(0, weights, type_id)
        self._add_source(1, inputs)
        self._add_source(2, experts)
        workspace.reserve_products(chosen.size, chosen.size * inputs.shape[-1], len(weights))

        format, matrices = FORMATS[type_id], dequantize(type_id, weights)[chosen] * (chosen >= 0)[..., None, None]
        self.expected = (matrices @ inputs[..., None])[..., 0]
        # Rounding moves a quantised input by up to half a step, independently of the others.
        peaks = np.abs(inputs).reshape(*inputs.shape[:2], -1, format.block_values).max(axis=-1).astype(np.float64)
        errors = peaks.repeat(format.block_values, axis=-1) * (3e-6 if isinstance(format, FloatFormat) else 2 / 127)
        self.tolerance = np.sqrt(matrices**2 @ errors[..., None] ** 2)[..., 0]


class Attention(Example):
    step_names = ("attend",)
    tolerance = 1e-4

    def __init__(
        self,
        workspace: Workspace,
        type_ids: tuple[int, int],
        queries: NDArray[np.float32],
        cache: tuple[NDArray[np.uint8], NDArray[np.uint8]],
        mask: NDArray[np.float16],
        cells: NDArray[np.int32] | None = None,
        sinks: NDArray[np.float32] | None = None,
        soft_cap: float = 0.0,
    ) -> None:
        """queries[slice, head, row], keys and values[KV head, cell], mask[slice, row, column], cells[slice, column]."""
        keys, values = map(dequantize, type_ids, cache, strict=False)
        (slices, heads, rows, width), columns = queries.shape, mask.shape[-1]
        super().__init__(workspace, (slices, rows, heads, values.shape[-1]))
        self.node["op_params"].view(np.float32)[0, :3] = width**-0.5, 0, soft_cap
        for index, source in ((0, queries), (3, mask[:, None]), (4, sinks), (5, cells)):
            self._add_source(index, source)
        for index in range(2):
            self._add_source(1 + index, cache[index], type_ids[index])
        workspace.reserve_scratch(attention.scratch_bytes(columns, width, values.shape[-1]))

        listed = np.arange(columns)[None] if cells is None else cells
        keys, values = (part[:, listed].swapaxes(0, 1).repeat(heads // len(part), axis=1) for part in (keys, values))
        scores = queries @ keys.swapaxes(2, 3) * width**-0.5
        weights = np.exp((soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores) + mask[:, None])
        totals = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
        self.expected = (weights @ values / np.maximum(totals, 1e-300)).swapaxes(1, 2)


def product_trial(workspace: Workspace, type_id: int) -> Product:
    """Nine experts get from one to nine rows each, which takes every path through the kernel."""
    generator, experts = np.random.default_rng(type_id), np.repeat(np.arange(9, dtype=np.int32), np.arange(1, 10))
    length = 1024 + FORMATS[type_id].block_values  # It ends within a panel.
    weights, inputs = random_weights(type_id, (9, 37, length), generator), generator.standard_normal((45, 1, length))
    return Product(workspace, type_id, weights, inputs.astype(np.float32), generator.permutation(experts)[:, None])


def attention_trial(workspace: Workspace, type_ids: tuple[int, int], rows: int) -> Attention:
    generator = np.random.default_rng(rows)
    keys, values = (random_weights(type_id, (2, 100, 64), generator) for type_id in type_ids)
    queries, sinks = generator.standard_normal((1, 2, rows, 64), np.float32), np.ones(2, np.float32)
    mask = np.where(generator.random((1, rows, 96)) < 0.7, 0, -np.inf).astype(np.float16)
    cells = generator.permutation(100)[None, :96].astype(np.int32)
    return Attention(workspace, type_ids, queries, (keys, values), mask, cells, sinks, soft_cap=5.0 * (rows % 2))
