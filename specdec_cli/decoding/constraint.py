"""What a grammar allows after the text, and after each guess below it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from specdec_cli.decoding.tree import History, Path


class Constraint(Protocol):
    """One state of a grammar. It never changes, so any number of guesses can branch from it."""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        """An end token is allowed only where the document is complete."""

    def after(self, token: int) -> Constraint | None:
        """None if the token is forbidden."""

    def forced(self) -> Sequence[int]:
        """The text that must come next, spelled as the tokenizer would spell it. Often empty."""

    def is_complete(self) -> bool:
        """Whether the text so far matches the whole grammar."""


class Pending:
    """The first state of a grammar that another thread is still setting up. The first question waits for it."""

    def __init__(self, start: Future[Constraint]) -> None:
        self._start = start

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return self._start.result().allows(tokens)

    def after(self, token: int) -> Constraint | None:
        return self._start.result().after(token)

    def forced(self) -> Sequence[int]:
        return self._start.result().forced()

    def is_complete(self) -> bool:
        return self._start.result().is_complete()


class Guide:
    """Finds the constraint's state for any history of one growing text."""

    def __init__(self, start: Constraint, prompt_length: int) -> None:
        self._length = prompt_length
        self._states: dict[Path, Constraint | None] = {(): start}

    def at(self, history: History) -> Constraint | None:
        """None below a forbidden guess, and for a position that the text has already passed."""
        if history.length < self._length:
            return None
        if history.length > self._length:
            self._states = {(): self._below(tuple(history.text[self._length : history.length]))}
            self._length = history.length
            assert self._states[()] is not None, "the text holds only allowed tokens"
        return self._below(history.path)

    def is_complete(self, text: Sequence[int]) -> bool:
        state = self.at(History(text, len(text)))
        return state is not None and state.is_complete()

    def _below(self, path: Path) -> Constraint | None:
        if path not in self._states:
            parent = self._below(path[:-1])
            self._states[path] = parent and parent.after(path[-1])
        return self._states[path]
