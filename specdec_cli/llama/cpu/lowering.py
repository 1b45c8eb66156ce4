"""Turns ggml's graph into programs of our kernels. Each run of nodes that we cover becomes one custom node."""

from collections.abc import Hashable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from specdec_cli.kernels import attention, scheduler
from specdec_cli.kernels.catalogue import Catalogue
from specdec_cli.kernels.formats import FORMATS, FloatFormat
from specdec_cli.kernels.layouts import TENSOR
from specdec_cli.kernels.product import panel_for
from specdec_cli.kernels.program import Program, Step, Workspace
from specdec_cli.llama import ggml
from specdec_cli.llama.cpu import graph
from specdec_cli.llama.cpu.graph import Integers, Tensors, read_tensors

_F32 = ggml.TYPE_IDS["f32"]
_PRODUCTS = (graph.MUL_MAT, graph.MUL_MAT_ID)
_ALL_THREADS = -1

# ggml's small operations, which run as steps of a program, and so need no barrier between them. Each treats a row alike
# whatever the other rows are, and uses no thread pool. These need a row of scratch memory,
_WITH_SCRATCH = ("ROPE", "SET_ROWS", "SOFT_MAX", "TOP_K")
# and these need none, on floats.
_WITHOUT_SCRATCH = (
    *("ADD", "ADD_ID", "SUB", "MUL", "DIV", "SQR", "SQRT", "LOG", "SCALE", "CLAMP", "UNARY", "GLU"),
    *("NORM", "RMS_NORM", "L2_NORM", "SUM_ROWS", "POOL_1D", "ARGSORT"),
    *("GET_ROWS", "CONT", "CPY", "DUP", "CONCAT", "REPEAT", "PAD", "FILL"),
)


class _Plan(NamedTuple):
    """It serves every graph of the same nodes, because kernels read shapes and addresses as they run."""

    nodes: Integers  # The addresses to compute.
    products: Integers  # Places in the graph.
    input_lengths: Integers
    matrices: int
    attentions: Integers
    scratch_users: Integers
    kept_alive: list[tuple[Program, Tensors]]


class Lowering:
    def __init__(self, catalogue: Catalogue, threads: int) -> None:
        self.left_to_ggml: set[int] = set()  # The operations of every node so far that no program took.
        self._catalogue = catalogue
        self._workspace = Workspace(threads)
        self._plans: dict[bytes, _Plan] = {}
        self._encoded: Hashable = None  # While planning: the inputs whose records the workspace holds.

    def rewrite(self, addresses: Integers) -> Integers:
        nodes = read_tensors(addresses)
        facts = addresses, nodes["op"], nodes["flags"], nodes["src"], nodes["ne"][:, 3] == 1
        key = b"".join(fact.tobytes() for fact in facts)
        if key not in self._plans:
            self._plans[key] = self._plan(addresses, nodes)
        self._reserve(self._plans[key], nodes)
        return self._plans[key].nodes

    def _reserve(self, plan: _Plan, nodes: Tensors) -> None:
        shapes, sources = nodes["ne"], nodes["src"]
        if len(plan.products):
            rows = shapes[plan.products, 1] * shapes[plan.products, 2]
            self._workspace.reserve_products(int(rows.max()), int((rows * plan.input_lengths).max()), plan.matrices)
        if len(plan.attentions):
            lengths = read_tensors(sources[plan.attentions, 1:4].ravel())["ne"][:, 0].reshape(-1, 3)
            assert not (lengths % attention.SPAN).any(), "llama.cpp pads every mask"
            key_width, value_width, cells = lengths.max(axis=0).tolist()
            self._workspace.reserve_scratch(attention.scratch_bytes(cells, key_width, value_width))
        if len(plan.scratch_users):
            row_length = read_tensors(sources[plan.scratch_users, 0])["ne"][:, 0].max()
            self._workspace.reserve_scratch(scheduler.ggml_scratch_bytes(int(row_length)))

    def _plan(self, addresses: Integers, nodes: Tensors) -> _Plan:
        ops, self._encoded = nodes["op"], None
        is_computed = ~np.isin(ops, [graph.NO_OP, *graph.VIEWS]) & (nodes["flags"] & graph.COMPUTE > 0)
        places = np.flatnonzero(is_computed)
        sources = np.zeros((len(nodes), 4), TENSOR)
        exists = nodes["src"][:, :4] != 0
        sources[exists] = read_tensors(nodes["src"][:, :4][exists])
        steps = {place: self._steps(int(addresses[place]), nodes[place], sources[place]) for place in places.tolist()}

        rewritten, kept_alive = [], []
        for is_ours, run in groupby(steps, lambda place: bool(steps[place])):
            if is_ours:
                program = Program([step for place in run for step in steps[place]], self._workspace)
                kept_alive.append((program, self._custom_node(program)))
                rewritten.append(kept_alive[-1][1].ctypes.data)
            else:
                rewritten += addresses[list(run)].tolist()
        is_covered = np.zeros(len(nodes), bool)
        is_covered[places] = list(map(bool, steps.values()))
        self.left_to_ggml.update(ops[is_computed & ~is_covered].tolist())
        products, attentions, scratch_users = (
            np.flatnonzero(is_covered & np.isin(ops, kinds))
            for kinds in (_PRODUCTS, graph.ATTENTION, [graph.op_id(name) for name in _WITH_SCRATCH])
        )
        weight_shapes = sources["ne"][products, 0]
        lengths, matrices = weight_shapes[:, 0], int(weight_shapes[:, 2].max(initial=1))
        return _Plan(np.array(rewritten, np.intp), products, lengths, matrices, attentions, scratch_users, kept_alive)

    def _steps(self, address: int, node: np.void, sources: Tensors) -> list[Step]:
        """Empty for a node that stays ggml's."""
        op = int(node["op"])
        if op in _PRODUCTS:
            return self._product_steps(address, node, sources) if _is_plain_product(node, sources) else []
        if op == graph.ATTENTION:
            if not _is_plain_attention(node, sources):
                return []
            key_type, value_type = sources["type"][1:3].tolist()
            return [Step.of(self._catalogue.attention((key_type, value_type)), "attend", address)]
        name = ggml.op_name(op).decode()
        has_floats = name == "GET_ROWS" or not (
            ggml.is_quantized(node["type"]) or ggml.is_quantized(sources[0]["type"])
        )
        if (name in _WITH_SCRATCH or (name in _WITHOUT_SCRATCH and has_floats)) and (function := ggml.cpu_op(name)):
            return [Step.of(self._catalogue.scheduler(), "ggml", address)._replace(argument=function)]
        return []

    def _product_steps(self, address: int, node: np.void, sources: Tensors) -> list[Step]:
        weights, type_id = sources[0], int(sources[0]["type"])
        kernel, (_, rows, matrices, _) = self._catalogue.product(type_id), weights["ne"].tolist()
        multiply = Step.of(kernel, "multiply", address)
        if matrices == 1:
            multiply = multiply._replace(weights=(int(weights["data"]), rows * int(weights["nb"][1])))
        encoded = (*node["src"][1:3].tolist(), matrices, panel_for(self._catalogue.isa, FORMATS[type_id]).encoding)
        is_shared, self._encoded = encoded == self._encoded, encoded
        return [multiply] if is_shared else [Step.of(kernel, "encode", address), multiply]

    def _custom_node(self, program: Program) -> Tensors:
        node = np.zeros(1, TENSOR)
        node["op"], node["flags"], node["ne"] = graph.CUSTOM, graph.COMPUTE, 1
        # ggml_custom_op_params: the function, the number of threads, and the function's last argument.
        node["op_params"][0].view(np.uint32)[:6] = np.array(
            [self._catalogue.scheduler()("run"), _ALL_THREADS, program.address], np.int64
        ).view(np.uint32)
        return node


def _is_plain_product(node: np.void, sources: Tensors) -> bool:
    """Weights as they lie in the file, times rows of floats, with no hint that asks ggml for another kernel."""
    weights, inputs = sources[:2]
    format = FORMATS.get(int(weights["type"]))
    return bool(
        format
        and weights["op"] == graph.NO_OP
        and not weights["flags"] & graph.INPUT
        and not weights["extra"]
        and weights["ne"][0] % format.block_values == 0
        and inputs["type"] == node["type"] == _F32
        and inputs["nb"][0] == 4
        and node["ne"][3] == 1
        and not node["op_params"][1]
    )


def _is_plain_attention(node: np.void, sources: Tensors) -> bool:
    """Masked, on a cache of floats, and without ALiBi."""
    queries, keys, values, mask = sources
    return bool(
        all(
            isinstance(FORMATS.get(int(cache["type"])), FloatFormat) and cache["ne"][3] == 1 for cache in (keys, values)
        )
        and queries["type"] == _F32
        and node["src"][3]
        and mask["ne"][2] == 1
        and all(tensor["ne"][0] % attention.SPAN == 0 for tensor in (keys, values, mask))
        and not node["op_params"][1]
    )
