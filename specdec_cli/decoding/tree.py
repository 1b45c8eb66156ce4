"""A draft is a tree of guesses. A chain is a tree without branches, and plain decoding is the empty draft."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Source = Literal["target", "draft", "lookup", "grammar"]
Path = tuple[int, ...]  # The guessed tokens that lead from the end of the text to a node.


class Distribution(NamedTuple):
    tokens: NDArray[np.intp]
    probs: NDArray[np.floating]

    def probability(self, token: int) -> float:
        return float(self.probs[self.tokens == token].sum())


class History(NamedTuple):
    """What precedes one token: the first `length` tokens of `text`, then `path`."""

    text: Sequence[int]
    length: int
    path: Path = ()

    @property
    def position(self) -> int:
        return self.length + len(self.path)

    def last(self, count: int) -> list[int]:
        from_text = min(self.length, max(0, count - len(self.path)))
        return [*self.text[self.length - from_text : self.length], *self.path[max(0, len(self.path) - count) :]]


@dataclass(eq=False, slots=True)
class Node:
    """A guess. The root, with an empty path, stands for the newest token of the text."""

    path: Path = ()
    source: Source = "target"
    path_probability: float = 1.0  # The chance that this guess and all before it are accepted.
    drawn_from: Distribution | None = None  # None for a guess picked by rank or by lookup.
    children: list[Node] = field(default_factory=list)  # Likeliest first.

    @property
    def token(self) -> int:
        return self.path[-1]

    def add(self, token: int, chance: float, source: Source, drawn_from: Distribution | None = None) -> Node:
        child = Node((*self.path, token), source, self.path_probability * chance, drawn_from)
        self.children.append(child)
        return child

    def descendants(self) -> Iterator[Node]:
        """Depth first, so that the likeliest path leads and a parent precedes its children."""
        for child in self.children:
            yield child
            yield from child.descendants()

    def keep_best(self, count: int, max_leaves: int) -> None:
        """Prune to the `count` likeliest descendants that form a tree of at most `max_leaves` leaves."""
        kept: set[Path] = {self.path}
        forked: set[Path] = set()
        leaves = 1
        for node in by_probability(self.descendants()):
            parent = node.path[:-1]
            branches = parent in forked
            if len(kept) <= count and parent in kept and leaves + branches <= max_leaves:
                kept.add(node.path)
                forked.add(parent)
                leaves += branches
        for node in [self, *self.descendants()]:
            node.children = [child for child in node.children if child.path in kept]


def by_probability(nodes: Iterable[Node]) -> list[Node]:
    """The sort is stable, so a parent stays ahead of a child of equal probability."""
    return sorted(nodes, key=lambda node: -node.path_probability)


class Draft(NamedTuple):
    root: Node
    min_width: int = 1  # The planner pads a pass when a wider one is cheaper.


class Room(NamedTuple):
    """What the next target pass can take."""

    pending: int  # Rows that lead the pass: the newest token, and any that the cache had to give back.
    guesses: int
    depth: int
    leaves: int
    tokens_left: int  # Before the answer must end.
