"""A small vector language. Running a Python function that uses it writes LLVM IR.

Python's own loops and conditions run once, at compile time, and so unroll and specialise the code. `loop`, `repeat` and
`when` run in the compiled code. Addresses are 64-bit integers. Floats are never fused or regrouped, except by `fma`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

type Type = Any
type Operand = "Value | int | float"

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, VOID, POINTER = ir.HalfType(), ir.FloatType(), ir.VoidType(), ir.PointerType()
CACHE_LINE = 64

_builder: ContextVar[Any] = ContextVar("builder")


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def _arithmetic(for_integers: str, for_floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        emit = getattr(_builder.get(), for_floats if left.is_float else for_integers)
        return Value(emit(left.ir, left.like(right).ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        emit = _builder.get().fcmp_ordered if left.is_float else _builder.get().icmp_signed
        return Value(emit(symbol, left.ir, left.like(right).ir))

    return apply


class Value:
    """A scalar or a vector of the compiled code. A scalar to the right of a vector is broadcast."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.type = value.type
        self.lanes: int = getattr(self.type, "count", 0)  # 0 for a scalar.
        self.element = self.type.element if self.lanes else self.type
        self.is_float = self.element in (F16, F32)

    __add__, __sub__, __mul__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub"), _arithmetic("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _arithmetic("", "fdiv"), _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__, signed_shift = _arithmetic("shl"), _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the kernel runs: use `when` or `select`")

    def like(self, other: Operand) -> Value:
        if not isinstance(other, Value):
            return constant(self.type, other)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def view(self, element: Type) -> Value:
        """The same bits, as elements of another type."""
        kind = vector(element, self.lanes * _bits(self.element) // _bits(element)) if self.lanes else element
        return Value(_builder.get().bitcast(self.ir, kind))

    def to(self, element: Type, signed: bool = True) -> Value:
        """The same numbers, as elements of another type."""
        if element == self.element:
            return self
        widens = _bits(element) > _bits(self.element)
        if self.is_float:
            name = "fpext" if element == F32 else "fptosi"
        else:
            name = "sitofp" if element == F32 else "trunc" if not widens else "sext" if signed else "zext"
        return Value(getattr(_builder.get(), name)(self.ir, vector(element, self.lanes) if self.lanes else element))

    def broadcast(self, lanes: int) -> Value:
        return shuffle(from_scalars([self]), [0] * lanes)

    def load(self, kind: Type, offset: Value | int = 0) -> Value:
        return Value(_builder.get().load(self.pointer(offset), typ=kind, align=1))

    def store(self, value: Value, offset: Value | int = 0) -> None:
        _builder.get().store(value.ir, self.pointer(offset), align=1)

    def pointer(self, offset: Value | int = 0) -> Any:
        builder = _builder.get()
        return builder.gep(builder.inttoptr(self.ir, POINTER), [self.like(offset).ir], source_etype=I8)

    def prefetch(self, offset: int = 0) -> None:
        """Starts to bring a line into the cache. Any address is allowed."""
        read, locality, data = (constant(I32, number) for number in (0, 2, 1))
        intrinsic("llvm.prefetch.p0", VOID, Value(self.pointer(offset)), read, locality, data)

    def atomic_load(self) -> Value:
        return Value(_builder.get().load_atomic(self.pointer(), "acquire", 8, typ=I64))

    def atomic_store(self, value: Operand) -> None:
        builder = _builder.get()
        builder.store_atomic(self.like(value).ir, builder.inttoptr(self.ir, I64.as_pointer()), "release", 8)

    def atomic_add(self, amount: Operand) -> Value:
        """Returns what was there before."""
        return Value(_builder.get().atomic_rmw("add", self.pointer(), self.like(amount).ir, "acq_rel"))


class Variable:
    """A value that a loop or a condition changes."""

    def __init__(self, first: Value | int) -> None:
        first = _integer(first)
        self._type, self._place = first.type, _allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(_builder.get().load(self._place, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        _builder.get().store(value.ir, self._place)


def stack(size: int) -> Value:
    """The address of this many bytes, aligned to a cache line."""
    place = _allocate(ir.ArrayType(I8, size))
    place.align = CACHE_LINE
    return Value(_builder.get().ptrtoint(place, I64))


def constant(kind: Type, value: float | Sequence[float]) -> Value:
    lanes = getattr(kind, "count", 0)
    return Value(ir.Constant(kind, [value] * lanes if lanes and not isinstance(value, Sequence) else value))


def from_scalars(scalars: Sequence[Value]) -> Value:
    result = ir.Constant(vector(scalars[0].type, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        result = _builder.get().insert_element(result, scalar.ir, I32(lane))
    return Value(result)


def shuffle(first: Value, picks: Iterable[int], second: Value | None = None) -> Value:
    """The picked lanes. Those of `second` are numbered after those of `first`."""
    lanes = list(picks)
    other = first if second is None else second
    return Value(_builder.get().shuffle_vector(first.ir, other.ir, constant(vector(I32, len(lanes)), lanes).ir))


def concatenate(parts: Sequence[Value]) -> Value:
    """The number of parts is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(first, range(2 * first.lanes), second)


def select(condition: Value, then: Value, otherwise: Operand) -> Value:
    return Value(_builder.get().select(condition.ir, then.ir, then.like(otherwise).ir))


def minimum(left: Value, right: Operand) -> Value:
    """`right` where `left` is not a number. So too `maximum`."""
    return select(left < right, left, right)


def maximum(left: Value, right: Operand) -> Value:
    return select(left > right, left, right)


def divide_up(dividend: Value, divisor: Value | int) -> Value:
    return (dividend + divisor - 1) // divisor


def fma(left: Value, right: Operand, addend: Operand) -> Value:
    """left * right + addend, rounded once."""
    return intrinsic(f"llvm.fma.v{left.lanes}f32", left.type, left, left.like(right), left.like(addend))


def reduce(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines the lanes. The order depends on their number, so `combine` must be exact."""
    while values.lanes > 1:
        half = values.lanes // 2
        values = combine(shuffle(values, range(half)), shuffle(values, range(half, 2 * half)))
    return Value(_builder.get().extract_element(values.ir, I32(0)))


def intrinsic(name: str, result: Type, *arguments: Value) -> Value:
    builder, signature = _builder.get(), ir.FunctionType(result, [argument.type for argument in arguments])
    declared = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(declared, [argument.ir for argument in arguments]))


def call(address: Value, result: Type, *arguments: Value) -> Value:
    builder, signature = _builder.get(), ir.FunctionType(result, [argument.type for argument in arguments])
    pointer = builder.inttoptr(address.ir, signature.as_pointer())
    return Value(builder.call(pointer, [argument.ir for argument in arguments]))


def assembly(text: str, constraints: str, result: Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return Value(_builder.get().asm(signature, text, constraints, [argument.ir for argument in arguments], True))


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with _builder.get().if_then(condition.ir):
        yield


@contextmanager
def repeat() -> Iterator[Callable[[Value], None]]:
    """Runs the block again and again. Yields a function that leaves it when a condition holds."""
    builder = _builder.get()
    top, after = builder.append_basic_block(), builder.append_basic_block()

    def leave_if(condition: Value) -> None:
        rest = builder.append_basic_block()
        builder.cbranch(condition.ir, after, rest)
        builder.position_at_end(rest)

    builder.branch(top)
    builder.position_at_end(top)
    yield leave_if
    builder.branch(top)
    builder.position_at_end(after)


@contextmanager
def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """As `for index in range(start, stop, step)`, counting up."""
    index = Variable(start)
    with repeat() as leave_if:
        leave_if(index.value >= stop)
        yield index.value
        index.value += step


@contextmanager
def function(module: Any, name: str, *parameters: Type) -> Iterator[list[Value]]:
    """Defines a C function that returns nothing. Yields its arguments."""
    defined = ir.Function(module, ir.FunctionType(VOID, parameters), name)
    defined.attributes.add("nounwind")
    builder = ir.IRBuilder(defined.append_basic_block())
    body = builder.append_basic_block()
    builder.branch(body)  # The first block holds only the variables.
    builder.position_at_end(body)
    token = _builder.set(builder)
    try:
        yield [Value(argument) for argument in defined.args]
        builder.ret_void()
    finally:
        _builder.reset(token)


def _integer(value: Value | int) -> Value:
    return value if isinstance(value, Value) else constant(I64, value)


def _allocate(kind: Type) -> Any:
    with _builder.get().goto_entry_block():
        return _builder.get().alloca(kind)


def _bits(element: Type) -> int:
    return 16 if element == F16 else 32 if element == F32 else int(element.width)
