"""Reads the same block from several rows of a matrix, and transposes it so that each lane holds one row."""

from collections.abc import Sequence

from specdec_cli.kernels.instruction_sets import InstructionSet
from specdec_cli.kernels.language import (
    F16,
    F32,
    I16,
    I32,
    I64,
    Type,
    Value,
    concatenate,
    from_scalars,
    shuffle,
    vector,
)


class Block:
    """No method reads a byte that it was not asked for, so a block may end where a mapping does."""

    def __init__(self, isa: InstructionSet, row_addresses: Value, offset: Value) -> None:
        """`row_addresses` points to one address for each lane. The block starts `offset` bytes into each row."""
        self.isa = isa
        self._starts = [row_addresses.load(I64, 8 * lane) + offset for lane in range(isa.lanes)]

    def scalar(self, kind: Type, offset: int) -> Value:
        return from_scalars([start.load(kind, offset) for start in self._starts])

    def half(self, offset: int) -> Value:
        return self.scalar(I16, offset).view(F16).to(F32)

    def words(self, offset: int, count: int) -> list[Value]:
        """Vector i holds each row's i-th 32-bit word from `offset` on. `count` is a multiple of four."""
        # Filling a register from 128-bit loads is cheaper than shuffling across it, but not four times over.
        side = 8 if self.isa.lanes == 16 and count % 8 == 0 else 4
        result = []
        for at in range(offset, offset + 4 * count, 4 * side):
            pieces = [start.load(vector(I32, side), at) for start in self._starts]
            result += _transpose([concatenate(pieces[row::side]) for row in range(side)])
        return result


def _transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transposes the squares that lie side by side in four or eight vectors."""
    if len(vectors) == 8:
        pairs = list(zip(_transpose(vectors[:4]), _transpose(vectors[4:]), strict=True))
        return [_interleave(upper, lower, 4, 8, half) for half in (0, 1) for upper, lower in pairs]
    a, b, c, d = vectors
    pairs = [(_interleave(a, b, 1, 4, half), _interleave(c, d, 1, 4, half)) for half in (0, 1)]
    return [_interleave(upper, lower, 2, 4, half) for upper, lower in pairs for half in (0, 1)]


def _interleave(first: Value, second: Value, unit: int, span: int, half: int) -> Value:
    """Within each `span` lanes, takes `unit` lanes from each vector in turn, out of the lower or the upper half."""
    picks = [
        source + base + half * span // 2 + start + lane
        for base in range(0, first.lanes, span)
        for start in range(0, span // 2, unit)
        for source in (0, first.lanes)
        for lane in range(unit)
    ]
    return shuffle(first, picks, second)
