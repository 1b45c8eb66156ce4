"""What the loop needs from a model. llama.cpp provides it, and so do the scripted models of the tests."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from specdec_cli.reporting import Advance

Logits = NDArray[np.float32]

COMMITTED = -1  # The parent of a row that follows the committed text.
MAX_WIDTH = 32  # Rows in one pass. From 64 rows on, llama.cpp's attention rounds differently.
MAX_OPEN_ROWS = 128  # Rows between two commits.


class Model(Protocol):
    """A committed text, and below its end a tree of open rows, numbered in the order that they were added."""

    @property
    def vocabulary_size(self) -> int: ...

    @property
    def context_limit(self) -> int:
        """The longest text that it can hold."""

    @property
    def max_leaves(self) -> int:
        """How many leaves the open tree may have; 1 allows only a chain."""

    @property
    def length(self) -> int:
        """The number of committed tokens. Tokens of the text beyond it are pending: they lead the next pass."""

    @property
    def replays_on_rejection(self) -> bool:
        """Whether rejecting one row of a pass gives back all of them."""

    def unread(self, prompt: Sequence[int]) -> int:
        """How many tokens `prefill` would have to read."""

    def prefill(self, prompt: Sequence[int], advance: Advance) -> Logits:
        """Make `prompt` the whole committed text, and return the logits after it."""

    def extend(self, tokens: Sequence[int], parents: Sequence[int], width: int, outputs: int) -> Logits:
        """Open rows in one pass, padded to `width`. Each row sees the committed text and its own ancestors.

        Returns the logits after the last `outputs` tokens, valid until the next call.
        """

    def commit(self, path: Sequence[int]) -> None:
        """Close the tree, keeping the rows of `path`. A cache may keep only a beginning of it: read `length`."""


def known_tokens(tokens: Sequence[int], vocabulary_size: int) -> list[int]:
    """The target may write a token that a draft lacks. Any stand-in only makes for a worse guess."""
    return [token if token < vocabulary_size else 0 for token in tokens]


class Vocabulary(Protocol):
    def piece(self, token: int) -> bytes:
        """The token's bytes, which may be part of a character. Empty for a control token."""

    def spelling(self, token: int) -> str:
        """How a control token is written in a prompt."""

    def is_end(self, token: int) -> bool: ...
