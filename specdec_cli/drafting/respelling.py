"""Bytes as the tokens of a vocabulary, also where they begin or end inside a character."""

import re
from collections.abc import Iterator
from functools import cached_property

from specdec_cli.llama.vocabulary import Vocabulary

_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")
_LONGEST_PART = 3  # Of a character, in bytes.


class Speller:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def tokens(self, data: bytes) -> list[int]:
        """What the vocabulary cannot spell is left out."""
        tokens: list[int] = []
        for index, part in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if index % 2:
                tokens += self._stray(part.encode(errors="surrogateescape"))
            elif part and self.vocabulary.can_spell(part):
                tokens += self.vocabulary.tokenize(part, continues=True)
        return tokens

    def first_token(self, data: bytes) -> int | None:
        """None unless it spells a beginning of the bytes."""
        first = next(iter(self.tokens(data)), None)
        piece = b"" if first is None else self.vocabulary.piece(first)
        return first if piece and data.startswith(piece) else None

    def _stray(self, data: bytes) -> Iterator[int]:
        while data:
            size = next((size for size in range(_LONGEST_PART, 1, -1) if data[:size] in self._parts), 1)
            if data[:size] in self._parts:
                yield self._parts[data[:size]]
            data = data[size:]

    @cached_property
    def _parts(self) -> dict[bytes, int]:
        pieces = enumerate(self.vocabulary.pieces())
        return {piece: token for token, piece in pieces if len(piece) <= _LONGEST_PART and not piece.isascii()}
