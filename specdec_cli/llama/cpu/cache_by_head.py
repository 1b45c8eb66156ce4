"""Keeps the KV cache in the order in which the CPU's attention kernel reads it.

That kernel walks one head through every cell. llama.cpp stores a cell's heads together, so each step lands kilobytes
from the last and waits for memory. Here the same memory holds one head's cells together:

    cell order:    cell 0: h0 h1 h2 | cell 1: h0 h1 h2 | ...
    by head:       h0: cell 0, cell 1, ... | h1: cell 0, cell 1, ... | ...

Only strides change, so every sum keeps its bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specdec_cli.kernels.layouts import TENSOR
from specdec_cli.llama.cpu import graph
from specdec_cli.llama.cpu.graph import Integers, Tensors, addresses_of, read_tensors
from specdec_cli.system import interrupts


class _Plan(NamedTuple):
    """Edited copies of the tensors that read and write the cache. The edits are the same at every width."""

    nodes: Integers
    originals: Integers
    copies: Tensors
    unedited_words: NDArray[np.bool_]
    views: dict[int, np.void]  # Among the copies: one for each layer's keys and for its values, by their owner.


class CacheByHead:
    def __init__(self, forget_graph: Callable[[], None]) -> None:
        self._forget_graph = forget_graph  # A rewritten graph is good only while its cache stays by head.
        self._plans: dict[bytes, _Plan] = {}
        self._owners: set[int] = set()
        self._by_head: dict[int, np.void] = {}
        self._is_empty = True
        self._gave_up = False

    @property
    def is_in_effect(self) -> bool:
        return bool(self._by_head)

    def clear(self) -> None:
        self._forget_graph()
        self._by_head, self._is_empty = {}, True

    def to_cell_order(self) -> None:
        """Must come before llama.cpp touches the cache in any way but a pass that goes through `rewrite`."""
        self._is_empty = False  # Whatever comes next may fill it.
        if self._by_head:
            with interrupts.deferred():
                self._forget_graph()
                while self._by_head:
                    _move(self._by_head.popitem()[1], by_head=False)

    def rewrite(self, addresses: Integers) -> Integers:
        if self._gave_up:
            return addresses
        nodes = read_tensors(addresses)
        key = addresses.tobytes() + nodes["op"].tobytes()
        if not (plan := self._plans.get(key) or self._plan(addresses, nodes)):
            self._gave_up = True
            self.to_cell_order()
            return addresses
        self._plans[key] = plan
        np.copyto(_words(plan.copies), _words(read_tensors(plan.originals)), where=plan.unedited_words)
        if not self._is_empty:
            for owner in plan.views.keys() - self._by_head.keys():
                _move(plan.views[owner], by_head=True)
        self._by_head |= plan.views
        self._is_empty = False
        return plan.nodes

    def _plan(self, addresses: Integers, nodes: Tensors) -> _Plan | None:
        """None for an architecture that uses its cache in other ways too, and would find it scrambled."""
        reads = np.flatnonzero(nodes["op"] == graph.ATTENTION)
        views_at = nodes["src"][reads, 1:3].ravel()  # Keys and values in turn.
        owners = read_tensors(views_at)["view_of"]
        if not self._owners.issuperset(owners.tolist()):
            self._owners.update(owners.tolist())
            self._plans.clear()  # Their uses of these were not checked.
        writes = np.flatnonzero((nodes["op"] == graph.SET_ROWS) & np.isin(nodes["src"][:, 2], owners))
        parts = [addresses[reads], views_at, addresses[writes], nodes["src"][writes, 0]]
        originals = np.concatenate(parts)
        copies = read_tensors(originals)
        attentions, views, stores, rows = np.split(copies, np.cumsum([len(part) for part in parts[:-1]]))
        if not _are_plain(views) or _uses(nodes, list(self._owners)) != len(views) + len(stores):
            return None

        head_bytes = views["nb"][:, 2].copy()
        views["nb"][:, 1], views["nb"][:, 2] = head_bytes, head_bytes * read_tensors(owners)["ne"][:, 1]
        attentions["src"][:, 1:3] = addresses_of(views).reshape(-1, 2)
        by_owner = dict(zip(owners.tolist(), views, strict=True))
        _split_into_heads(stores, rows, np.array([by_owner[owner] for owner in stores["src"][:, 2]], TENSOR))
        rewritten = addresses.copy()
        rewritten[reads], rewritten[writes] = addresses_of(attentions), addresses_of(stores)
        return _Plan(rewritten, originals, copies, _words(copies) == _words(read_tensors(originals)), by_owner)


def _are_plain(views: Tensors) -> bool:
    """Whether each is the first cells of a cache, split into heads, and layers that share one split it alike."""
    owners = views["view_of"]
    if not owners.all():
        return False
    caches, heads, (_, cell_bytes, head_bytes, _) = read_tensors(owners), views["ne"][:, 2], views["nb"].T
    conditions = (
        (caches["op"] == graph.NO_OP) & (caches["ne"][:, 2:] == 1).all(axis=1),
        (views["data"] == caches["data"]) & (views["ne"][:, 3] == 1),
        (cell_bytes == caches["nb"][:, 1]) & (cell_bytes == heads * head_bytes),
    )
    return bool(np.all(conditions)) and len(set(zip(owners, heads, strict=True))) == len(set(owners))


def _uses(nodes: Tensors, caches: list[int]) -> int:
    """How often nodes that compute something have one of these tensors, or a view of one, as a source."""
    sources = nodes["src"][~np.isin(nodes["op"], graph.VIEWS)].ravel()
    sources = sources[sources != 0]
    owners = read_tensors(sources)["view_of"]
    return int(np.isin(np.where(owners, owners, sources), caches).sum())


def _split_into_heads(stores: Tensors, rows: Tensors, views: Tensors) -> None:
    """Has each store put its rows where its view will look for them."""
    heads = views["ne"][:, 2]
    for tensors in (rows, stores):
        tensors["ne"][:, 0] //= heads
        tensors["ne"][:, 2] = heads
    rows["nb"][:, 2] = rows["ne"][:, 0] * rows["nb"][:, 0]
    stores["nb"][:, 1:3] = views["nb"][:, 1:3]
    stores["src"][:, 0] = addresses_of(rows)


def _move(view: np.void, by_head: bool) -> None:
    """Reorders a cache in place. Its view reaches as far as the last cell in use."""
    (_, used_cells, heads, _), (_, head_bytes, plane_bytes, _) = view["ne"].tolist(), view["nb"].tolist()
    vectors = graph.memory(int(view["data"]), heads * plane_bytes).view(f"V{head_bytes}")
    in_cell_order, in_head_order = vectors.reshape(-1, heads), vectors.reshape(heads, -1).T
    source, destination = (in_cell_order, in_head_order) if by_head else (in_head_order, in_cell_order)
    destination[:used_cells] = source[:used_cells].copy()


def _words(tensors: Tensors) -> Integers:
    return tensors.view(np.intp)
