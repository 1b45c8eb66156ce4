"""Puts other nodes in the place of a graph's products of weights and inputs.

Arrays here have an entry for each product, so that a whole graph is handled in a few numpy calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.llama import graph
from specdec_cli.llama.ggml import TYPE_IDS
from specdec_cli.llama.graph import Integers, Tensors, addresses_of, new_tensors, read_tensors

F32, FLOAT_BYTES = TYPE_IDS["f32"], 4
TILE_ROWS = 4  # ggml's matrix kernels read this many rows of weights side by side.


class Steps(NamedTuple):
    """The nodes for each product, in the order in which they run."""

    prepare: Sequence[Tensors]  # The source of the first is set to the product's inputs.
    multiply: Tensors
    write: Tensors  # Its data is set to the product's.
    multiplies_for: Integers  # A product may have several such nodes.
    kept_alive: Sequence[NDArray[Any]]  # Whatever else the nodes point to.


class _Plan(NamedTuple):
    places: Integers
    steps: Steps
    added: Integers  # Addresses.
    order: Integers  # Indices into the graph's own nodes followed by the added ones.


class Splicer(ABC):
    def __init__(self) -> None:
        self._plans: dict[bytes, _Plan | None] = {}  # By a graph's products: a few for each width.

    @abstractmethod
    def applies(self, weights: Tensors, widths: Integers) -> NDArray[np.bool_]: ...

    @abstractmethod
    def steps(self, weights: Tensors, widths: Integers) -> Steps: ...

    def rewrite(self, addresses: Integers) -> Integers:
        nodes = read_tensors(addresses)
        places = np.flatnonzero(nodes["op"] == graph.PRODUCT)
        # In one model's graphs, the same weights at the same place always get the same kind of input.
        key = np.concatenate([[len(nodes)], places, nodes["src"][places, 0], nodes["ne"][places, 1]]).tobytes()
        if key not in self._plans:
            self._plans[key] = self._plan(nodes, places) if len(places) else None
        if not (plan := self._plans[key]):
            return addresses
        # llama.cpp builds its graph anew for each width, so the tensors and the memory around a product move.
        plan.steps.prepare[0]["src"][:, 0] = nodes["src"][plan.places, 1]
        plan.steps.write["data"] = nodes["data"][plan.places]
        return np.concatenate([addresses, plan.added])[plan.order]

    def _plan(self, nodes: Tensors, places: Integers) -> _Plan | None:
        products = nodes[places]
        weights, inputs = map(read_tensors, products["src"][:, :2].T)
        widths = products["ne"][:, 1]
        chosen = _is_plain(products, weights, inputs) & self.applies(weights, widths)
        if not chosen.any():
            return None
        try:
            places, steps = places[chosen], self.steps(weights[chosen], widths[chosen])
        except OSError:  # A sandbox or a limit refused some memory. The pass is right without the rewrite.
            return None
        added = np.concatenate([addresses_of(step) for step in (*steps.prepare, steps.multiply, steps.write)])
        positions = [np.arange(len(nodes)), *[places] * len(steps.prepare), places[steps.multiplies_for], places]
        order = np.concatenate(positions).argsort(kind="stable")
        return _Plan(places, steps, added, order[~np.isin(order, places)])


def _is_plain(products: Tensors, weights: Tensors, inputs: Tensors) -> NDArray[np.bool_]:
    """One whole matrix, as it lies in the file, times rows of floats, with no hint to the kernels."""
    conditions = (
        products["flags"] & graph.COMPUTE > 0,
        ~products["op_params"].any(axis=1),
        (products["ne"][:, 2:] == 1).all(axis=1),
        (weights["op"] == graph.NO_OP) & (weights["extra"] == 0),
        (inputs["type"] == F32) & (inputs["nb"][:, 0] == FLOAT_BYTES),
    )
    return np.asarray(np.all(conditions, axis=0))


def interleaving(sums_at: Integers, planes: Integers, lengths: Integers, widths: Integers) -> tuple[Tensors, Tensors]:
    """A node that turns sums[plane][input][i] into outputs[input][i * planes + plane], and its source."""
    shape, row_bytes = (planes, lengths, widths), FLOAT_BYTES * lengths
    source = new_tensors(F32, sums_at, shape, (row_bytes * widths, FLOAT_BYTES, row_bytes))
    # A concatenation that ends with its first source is ggml's fastest strided copy, by a factor of eight.
    node = new_tensors(
        F32, sums_at, shape, (FLOAT_BYTES, FLOAT_BYTES * planes, row_bytes * planes), graph.CONCAT, source, source
    )
    node["op_params"][:, 0] = 3  # The axis.
    return node, source
