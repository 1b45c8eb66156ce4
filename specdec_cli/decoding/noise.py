"""Randomness as a pure function of the seed and the position, so that no draft or timing can shift a draw."""

import hashlib
import struct
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# Each has its own numbers. "text" decides the output under the default rule; the rest serve rejection sampling.
Purpose = Literal["text", "draft", "test", "residual"]


def _keys(seed: int, purpose: Purpose, position: int) -> tuple[int, int]:
    digest = hashlib.blake2s(struct.pack("<QQ", seed, position), digest_size=8, person=purpose.encode()).digest()
    return struct.unpack("<II", digest)


def uniform(seed: int, purpose: Purpose, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float32]:
    """One number in (0, 1) for each token, whatever other tokens are asked for with it."""
    first_key, second_key = _keys(seed, purpose, position)
    bits = tokens.astype(np.uint32)
    bits *= np.uint32(0x9E3779B1)
    bits += np.uint32(first_key)
    bits ^= bits >> 16
    bits *= np.uint32(0x7FEB352D)
    bits ^= np.uint32(second_key)
    bits ^= bits >> 15
    bits *= np.uint32(0x846CA68B)
    bits ^= bits >> 16
    values = bits.astype(np.float32)
    values += np.float32(0.5)
    values *= np.float32((1 - 2**-23) / 2**32)  # Rounding must not reach 1.
    return values


def gumbel(seed: int, purpose: Purpose, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float32]:
    # The winners are the uniforms near zero, where float32 is finest.
    values = uniform(seed, purpose, position, tokens)
    np.log1p(np.negative(values, out=values), out=values)
    np.log(np.negative(values, out=values), out=values)
    return np.negative(values, out=values)
