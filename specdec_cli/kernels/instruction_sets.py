"""What differs between CPUs: the size of a vector, the dot-product step, and a byte lookup.

The step multiplies four bytes of weights by four of inputs in each 32-bit lane. It is exact, so all give the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from specdec_cli.kernels.language import I8, I16, I32, VOID, Value, assembly, constant, intrinsic, vector

MAX_INPUT = 127  # Quantised inputs are symmetric.


class Sum(NamedTuple):
    """A dot product under way. AVX2 gathers steps in 16 bits for as long as they fit."""

    total: Value
    recent: Value | None = None
    steps: int = 0


class InstructionSet(ABC):
    name: str
    baseline: str  # The oldest CPU of its kind, in LLVM's spelling.
    features: tuple[str, ...]  # What it needs beyond that.
    lanes: int  # Of 32 bits.
    registers: int
    is_default: bool  # Only where our kernels have been timed against llama.cpp's.
    multiplies_signed: bool  # Whether `step` takes signed weights as well as small unsigned ones.

    @abstractmethod
    def step(self, so_far: Sum, weights: Value, inputs: Value, largest: int | None) -> Sum:
        """`largest` bounds unsigned weights, and is None for signed ones."""

    def total(self, so_far: Sum) -> Value:
        return so_far.total

    @abstractmethod
    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """Replaces each byte by one of 16."""

    @abstractmethod
    def pause(self) -> None:
        """Tells the core that this thread is waiting."""


class _X86(InstructionSet):
    baseline, is_default = "x86-64", True

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        name = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}[self.lanes]
        tables = constant(vector(I8, 4 * self.lanes), [*table] * (self.lanes // 4))
        return intrinsic(name, tables.type, tables, indices.view(I8)).view(I32)

    def pause(self) -> None:
        intrinsic("llvm.x86.sse2.pause", VOID)


class Avx2(_X86):
    name, lanes, registers, multiplies_signed = "AVX2", 8, 16, True
    features: tuple[str, ...] = ("avx2", "fma", "f16c")

    def step(self, so_far: Sum, weights: Value, inputs: Value, largest: int | None) -> Sum:
        weights, inputs = weights.view(I8), inputs.view(I8)
        if largest is None:  # The instruction's first operand is unsigned, so the signs move to the second.
            weights, inputs = (intrinsic("llvm.x86.avx2.psign.b", x.type, x, weights) for x in (weights, inputs))
        pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights, inputs)
        so_far = Sum(so_far.total, pairs if so_far.recent is None else _pinned(so_far.recent + pairs), so_far.steps + 1)
        has_room = (so_far.steps + 1) * 2 * (largest or 128) * MAX_INPUT < 2**15
        return so_far if has_room else Sum(self.total(so_far))

    def total(self, so_far: Sum) -> Value:
        if so_far.recent is None:
            return so_far.total
        widened = intrinsic("llvm.x86.avx2.pmadd.wd", so_far.total.type, so_far.recent, so_far.recent.like(1))
        return _pinned(so_far.total + widened)


class AvxVnni(_X86):
    name, lanes, registers, multiplies_signed = "AVX-VNNI", 8, 16, False
    features: tuple[str, ...] = (*Avx2.features, "avxvnni")

    def step(self, so_far: Sum, weights: Value, inputs: Value, largest: int | None) -> Sum:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return Sum(intrinsic(name, so_far.total.type, so_far.total, weights.view(I8), inputs.view(I8)))


class Avx512Vnni(AvxVnni):
    name, lanes, registers = "AVX-512 VNNI", 16, 32
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")


class ArmDotprod(InstructionSet):
    name, lanes, registers, multiplies_signed = "ARM dotprod", 4, 32, True
    baseline, features, is_default = "generic", ("dotprod",), False

    def step(self, so_far: Sum, weights: Value, inputs: Value, largest: int | None) -> Sum:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return Sum(intrinsic(name, so_far.total.type, so_far.total, weights.view(I8), inputs.view(I8)))

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        entries = constant(vector(I8, 16), [*table])
        return intrinsic("llvm.aarch64.neon.tbl1.v16i8", entries.type, entries, indices.view(I8)).view(I32)

    def pause(self) -> None:
        intrinsic("llvm.aarch64.hint", VOID, constant(I32, 1))  # YIELD.


def _pinned(value: Value) -> Value:
    """The same value, hidden from LLVM, which would otherwise regroup integer sums until the registers spill."""
    return assembly("", "=x,0", value.type, value)


INSTRUCTION_SETS = (Avx512Vnni(), AvxVnni(), Avx2(), ArmDotprod())  # Fastest first.
