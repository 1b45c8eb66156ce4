"""ggml's weight formats. Each only unpacks a block: the product is the same for all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specdec_cli.kernels.language import F16, F32, I8, I16, I32, Value, select, shuffle
from specdec_cli.kernels.rows import Block

FLOAT_BLOCK = 32  # Floats are read this many at a time, so a row's length must be a multiple.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Run(NamedTuple):
    """The weights that share a scale. Each is scale * (code - the format's zero) + offset."""

    codes: Sequence[Value]  # Four bytes to a lane.
    scale: Value
    offset: Value | None = None


@dataclass(frozen=True)
class QuantFormat:
    name: str
    block_values: int
    block_bytes: int
    unpack: Callable[[Block], Iterator[Run]]
    largest: int | None  # Of unsigned codes. None for signed bytes.
    zero: int = 0
    has_offset: bool = False  # Never together with a zero.
    run_values: int = 32


@dataclass(frozen=True)
class FloatFormat:
    name: str
    value_bytes: int
    widen: Callable[[Value], Value]  # From a vector of the stored words to one of all their floats.
    block_values: int = FLOAT_BLOCK

    @property
    def block_bytes(self) -> int:
        return self.block_values * self.value_bytes

    def unpack(self, block: Block) -> Iterator[Value]:
        per_word = 4 // self.value_bytes
        for word in block.words(0, self.block_bytes // 4):
            for first in range(per_word):
                stored = word.view(I16 if per_word == 2 else I32)
                yield self.widen(shuffle(stored, range(first, stored.lanes, per_word)))


Format = QuantFormat | FloatFormat


def _bits(word: Value, first: int, count: int, to: int = 0) -> Value:
    """In each byte, moves `count` bits from place `first` to place `to`, and clears the rest."""
    moved = word >> first - to if first >= to else word << to - first
    return moved & ((1 << count) - 1 << to) * 0x01010101


def _nibbles(words: Sequence[Value]) -> list[Value]:
    return [_bits(word, first, 4) for first in (0, 4) for word in words]


def _byte(words: Sequence[Value], index: int) -> Value:
    """The signed byte at this index, as a float."""
    return (words[index // 4] << 24 - 8 * (index % 4)).signed_shift(24).to(F32)


def _five_bits(block: Block, offset: int) -> list[Value]:
    """The multiplication spreads four bits of `high` over four bytes."""
    high, low = block.scalar(I32, offset), _nibbles(block.words(offset + 4, 4))
    return [word | (high >> 4 * index & 15) * 0x02040810 & 0x10101010 for index, word in enumerate(low)]


def _looked_up(block: Block, offset: int, table: Sequence[int]) -> list[Value]:
    return [block.isa.lookup(table, word) for word in _nibbles(block.words(offset, 4))]


def _q8_0(block: Block) -> Iterator[Run]:
    yield Run(block.words(2, 8), block.half(0))


def _q4_0(block: Block) -> Iterator[Run]:
    yield Run(_nibbles(block.words(2, 4)), block.half(0))


def _q4_1(block: Block) -> Iterator[Run]:
    yield Run(_nibbles(block.words(4, 4)), block.half(0), block.half(2))


def _q5_0(block: Block) -> Iterator[Run]:
    yield Run(_five_bits(block, 2), block.half(0))


def _q5_1(block: Block) -> Iterator[Run]:
    yield Run(_five_bits(block, 4), block.half(0), block.half(2))


def _iq4_nl(block: Block) -> Iterator[Run]:
    yield Run(_looked_up(block, 2, IQ4_VALUES), block.half(0))


def _iq4_xs(block: Block) -> Iterator[Run]:
    head, low, _, _ = block.words(0, 4)
    d = _half(head, 0)
    for run in range(8):
        scale = low >> 4 * run & 15 | (head >> 16 + 2 * run & 3) << 4
        yield Run(_looked_up(block, 8 + 16 * run, IQ4_VALUES), d * (scale - 32).to(F32))


def _mxfp4(block: Block) -> Iterator[Run]:
    exponent = block.scalar(I8, 0).to(I32, signed=False)
    half_scale = select(exponent < 2, exponent.like(0x00200000) << (exponent & 1), exponent - 1 << 23)
    yield Run(_looked_up(block, 1, [value + 12 for value in FP4_DOUBLED]), half_scale.view(F32))


def _half(word: Value, index: int) -> Value:
    return (word >> 16 * index).to(I16).view(F16).to(F32)


def _with_six_bit_scales(block: Block, codes: Iterator[Sequence[Value]]) -> Iterator[Run]:
    head, first, second, third = block.words(0, 4)
    d, minus_d_min = _half(head, 0), _half(head, 1) * -1.0
    scales = _bits(first, 0, 6), _bits(third, 0, 4) | _bits(first, 6, 2, to=4)
    mins = _bits(second, 0, 6), _bits(third, 4, 4) | _bits(second, 6, 2, to=4)
    for run, run_codes in enumerate(codes):
        yield Run(run_codes, d * _byte(scales, run), minus_d_min * _byte(mins, run))


def _nibble_runs(block: Block, offset: int) -> Iterator[Sequence[Value]]:
    for at in range(offset, offset + 128, 32):
        codes = _nibbles(block.words(at, 8))
        yield from (codes[:8], codes[8:])


def _q4_k(block: Block) -> Iterator[Run]:
    return _with_six_bit_scales(block, _nibble_runs(block, 16))


def _q5_k(block: Block) -> Iterator[Run]:
    high = block.words(16, 8)
    codes = (
        [word | _bits(top, run, 1, to=4) for word, top in zip(low, high, strict=True)]
        for run, low in enumerate(_nibble_runs(block, 48))
    )
    return _with_six_bit_scales(block, codes)


def _q6_k(block: Block) -> Iterator[Run]:
    d, scales = block.half(208), block.words(192, 4)
    for half in range(2):
        low, high = _nibbles(block.words(64 * half, 16)), block.words(128 + 32 * half, 8)
        for run in range(8):
            codes = [low[at] | _bits(high[at % 8], at // 8 * 2, 2, to=4) for at in range(4 * run, 4 * run + 4)]
            yield Run(codes, d * _byte(scales, 8 * half + run))


def _two_bit_runs(block: Block, offset: int) -> Iterator[Sequence[Value]]:
    for at in (offset, offset + 32):
        words = block.words(at, 8)
        for run in range(8):
            yield [_bits(word, run // 2 * 2, 2) for word in words[run % 2 * 4 :][:4]]


def _q2_k(block: Block) -> Iterator[Run]:
    d, minus_d_min, packed = block.half(80), block.half(82) * -1.0, _nibbles(block.words(0, 4))
    for run, codes in enumerate(_two_bit_runs(block, 16)):
        yield Run(codes, d * _byte(packed[:4], run), minus_d_min * _byte(packed[4:], run))


def _q3_k(block: Block) -> Iterator[Run]:
    d, high, (_, *packed) = block.half(108), block.words(0, 8), block.words(92, 4)
    scales = [word | _bits(packed[2], 2 * index, 2, to=4) for index, word in enumerate(_nibbles(packed[:2]))]
    for run, low in enumerate(_two_bit_runs(block, 32)):
        codes = [word | _bits(high[run % 2 * 4 + at], run // 2, 1, to=2) for at, word in enumerate(low)]
        yield Run(codes, d * (_byte(scales, run) - 32.0))


# By ggml's type id.
FORMATS: dict[int, Format] = {
    0: FloatFormat("F32", 4, lambda stored: stored.view(F32)),
    1: FloatFormat("F16", 2, lambda stored: stored.view(F16).to(F32)),
    30: FloatFormat("BF16", 2, lambda stored: (stored.to(I32, signed=False) << 16).view(F32)),
    2: QuantFormat("Q4_0", 32, 18, _q4_0, largest=15, zero=8),
    3: QuantFormat("Q4_1", 32, 20, _q4_1, largest=15, has_offset=True),
    6: QuantFormat("Q5_0", 32, 22, _q5_0, largest=31, zero=16),
    7: QuantFormat("Q5_1", 32, 24, _q5_1, largest=31, has_offset=True),
    8: QuantFormat("Q8_0", 32, 34, _q8_0, largest=None),
    10: QuantFormat("Q2_K", 256, 84, _q2_k, largest=3, has_offset=True, run_values=16),
    11: QuantFormat("Q3_K", 256, 110, _q3_k, largest=7, zero=4, run_values=16),
    12: QuantFormat("Q4_K", 256, 144, _q4_k, largest=15, has_offset=True),
    13: QuantFormat("Q5_K", 256, 176, _q5_k, largest=31, has_offset=True),
    14: QuantFormat("Q6_K", 256, 210, _q6_k, largest=63, zero=32, run_values=16),
    20: QuantFormat("IQ4_NL", 32, 18, _iq4_nl, largest=None),
    23: QuantFormat("IQ4_XS", 256, 136, _iq4_xs, largest=None),
    39: QuantFormat("MXFP4", 32, 17, _mxfp4, largest=24, zero=12),
}
