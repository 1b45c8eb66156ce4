"""States of earlier prompts that wait in memory, so that one conversation does not evict another."""

from collections.abc import Sequence
from dataclasses import dataclass

from specdec_cli.llama.context import State

MAX_STATES = 32  # Each is compared with every new prompt.


@dataclass(frozen=True, eq=False)
class Kept:
    owner: object  # The model whose state it is.
    tokens: Sequence[int]
    state: State


class PromptMemory:
    """The models share one limit. The least recently used state goes first."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._kept: list[Kept] = []

    def entries(self, owner: object) -> list[Kept]:
        return [kept for kept in self._kept if kept.owner is owner]

    def make_room(self, size: int) -> bool:
        """Before a state is copied, so that the limit holds at every moment."""
        if size > self._max_bytes:
            return False
        while len(self._kept) >= MAX_STATES or size + sum(kept.state.nbytes for kept in self._kept) > self._max_bytes:
            del self._kept[0]
        return True

    def add(self, kept: Kept) -> None:
        self._kept.append(kept)

    def remove(self, kept: Kept) -> None:
        self._kept = [other for other in self._kept if other is not kept]
