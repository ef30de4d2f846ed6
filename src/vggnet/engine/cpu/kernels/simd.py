"""A small language for vector code, which Numba's own loops do not take to the processor's peak.

A function marked `@routine` runs once, at compile time, and writes LLVM IR that kernels then call. Its Python loops
therefore unroll, and its `loop`s stay loops.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import nan
from typing import Any

from llvmlite import ir

from vggnet.engine.cpu.runtime.target import LANES, MASK_GROUP

F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
VECTOR, INTEGERS, MASK = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES), ir.IntType(MASK_GROUP)

ROUTINES: list[Routine] = []

_builder: ContextVar[Any] = ContextVar("builder")


def builder() -> Any:
    """Return the LLVM builder of the routine that is being written."""
    return _builder.get()


def to_pointer(builder: Any, address: Any, kind: Any) -> Any:
    """Emit the conversion of an address, which counts floats, to an LLVM pointer."""
    # Numba inlines a helper after LLVM has rewritten its pointers as offsets from null, whose stores LLVM then drops.
    builder.function.attributes.update(["null_pointer_is_valid"])  # `add` takes only what llvmlite has listed
    return builder.inttoptr(builder.shl(address, I64(2)), kind.as_pointer())


def call_function(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics, or of a routine."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


class Value:
    """A value in the routine that is being written. Operations on it emit instructions."""

    def __init__(self, value: Any) -> None:
        self.ir = value


class Int(Value):
    """A 64-bit integer. Comparisons give 0 or 1."""

    @staticmethod
    def of(value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(I64(value))

    def __add__(self, other: Int | int) -> Int:
        return Int(builder().add(self.ir, Int.of(other).ir))

    def __sub__(self, other: Int | int) -> Int:
        return Int(builder().sub(self.ir, Int.of(other).ir))

    def __mul__(self, other: Int | int) -> Int:
        return Int(builder().mul(self.ir, Int.of(other).ir))

    def __and__(self, other: Int | int) -> Int:
        return Int(builder().and_(self.ir, Int.of(other).ir))

    def __rshift__(self, bits: int) -> Int:
        return Int(builder().ashr(self.ir, I64(bits)))

    def __gt__(self, other: Int | int) -> Int:
        return Int(builder().zext(builder().icmp_signed(">", self.ir, Int.of(other).ir), I64))

    def __le__(self, other: Int | int) -> Int:
        return Int.of(1) - (self > other)


class Vector(Value):
    """LANES floats. A product and a sum may be fused into a multiply-add."""

    @staticmethod
    def of(value: Vector | float) -> Vector:
        return value if isinstance(value, Vector) else Vector(VECTOR([float(value)] * LANES))

    def __add__(self, other: Vector) -> Vector:
        return Vector(builder().fadd(self.ir, other.ir, flags=("contract",)))

    def __sub__(self, other: Vector) -> Vector:
        return Vector(builder().fsub(self.ir, other.ir, flags=("contract",)))

    def __mul__(self, other: Vector | float) -> Vector:
        return Vector(builder().fmul(self.ir, Vector.of(other).ir, flags=("contract",)))

    def __truediv__(self, other: Vector) -> Vector:
        return Vector(builder().fdiv(self.ir, other.ir))

    def times_plus(self, factor: Vector, addend: Vector) -> Vector:
        """Multiply and add, fused wherever the processor can, and not only where LLVM sees fit."""
        return Vector(call_function(builder(), f"llvm.fmuladd.v{LANES}f32", VECTOR, self.ir, factor.ir, addend.ir))

    def sqrt(self) -> Vector:
        return Vector(call_function(builder(), f"llvm.sqrt.v{LANES}f32", VECTOR, self.ir))

    def bits(self) -> Words:
        return Words(builder().bitcast(self.ir, INTEGERS))

    def to_bfloat16(self) -> Vector:
        """Round to the nearest float whose low 16 bits are zero."""
        rounded = (self.bits() + Words.of(1 << 15)).high_half().floats()
        is_nan = builder().fcmp_unordered("uno", self.ir, self.ir)  # whose bits could carry into the sign
        return Vector(builder().select(is_nan, Vector.of(nan).ir, rounded.ir))

    def at_least(self, floor: Vector) -> Vector:
        """Return the larger of the two; a NaN in `self` stays."""
        return Vector(builder().select(builder().fcmp_ordered(">", floor.ir, self.ir), floor.ir, self.ir))

    def maximum(self, other: Vector) -> Vector:
        """Return the larger of the two; a NaN in either stays."""
        is_nan = builder().fcmp_unordered("uno", other.ir, other.ir)
        return Vector(builder().select(is_nan, other.ir, self.at_least(other).ir))

    def where_above(self, other: Vector, above: Vector, otherwise: Vector) -> Vector:
        """Return `above` in each lane where `self` is larger than `other` or either is NaN."""
        return Vector(builder().select(builder().fcmp_unordered(">", self.ir, other.ir), above.ir, otherwise.ir))

    def where_byte_is(self, bytes: Pointer, index: Int, wanted: Int) -> Vector:
        """Zero each lane whose byte is not the wanted one. The index counts bytes, as in `store_bytes`."""
        kind = ir.VectorType(I8, LANES)
        found = builder().load(builder().bitcast(builder().gep(bytes._to(I8), [index.ir]), kind.as_pointer()), align=1)
        is_wanted = builder().icmp_unsigned("==", found, _broadcast(builder().trunc(wanted.ir, I8)))
        return Vector(builder().select(is_wanted, self.ir, Vector.of(0).ir))

    def where_set(self, bits: Int, first: int) -> Vector:
        """Zero each lane whose bit is clear. The lanes' bits start at bit `first`."""
        lane_bits = INTEGERS([1 << bit for bit in range(first, first + LANES)])
        masked = builder().and_(_broadcast(builder().trunc(bits.ir, I32)), lane_bits)
        is_set = builder().icmp_unsigned("==", masked, lane_bits)
        return Vector(builder().select(is_set, self.ir, Vector.of(0).ir))


class Words(Value):
    """LANES 32-bit integers, each of which may be two 16-bit halves."""

    @staticmethod
    def of(value: int) -> Words:
        return Words(INTEGERS([value] * LANES))

    @staticmethod
    def joined(low: Words, high: Words) -> Words:
        """Return the low halves of both, side by side."""
        return Words(builder().or_(builder().and_(low.ir, Words.of(0xFFFF).ir), high.low_half().ir))

    def __add__(self, other: Words) -> Words:
        return Words(builder().add(self.ir, other.ir))

    def __mul__(self, other: Words) -> Words:
        """Multiply the signed halves, and add each word's two products: x86's `pmaddwd`, or with a sum `vpdpwssd`."""
        halves, wide = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)
        products = builder().mul(*(builder().sext(builder().bitcast(one.ir, halves), wide) for one in (self, other)))
        picks = (INTEGERS(list(range(half, 2 * LANES, 2))) for half in (0, 1))
        return Words(builder().add(*(builder().shuffle_vector(products, products, lanes) for lanes in picks)))

    def low_half(self) -> Words:
        """Return the low half in the place of the high one, with zeros below it."""
        return Words(builder().shl(self.ir, Words.of(16).ir))

    def high_half(self) -> Words:
        """Return the high half, with zeros below it."""
        return Words(builder().and_(self.ir, Words.of(-1 << 16).ir))

    def shifted_down(self) -> Words:
        """Return the high half in the place of the low one."""
        return Words(builder().lshr(self.ir, Words.of(16).ir))

    def floats(self) -> Vector:
        """Return the same bits as floats."""
        return Vector(builder().bitcast(self.ir, VECTOR))

    def to_float(self) -> Vector:
        """Return the same values as floats."""
        return Vector(builder().sitofp(self.ir, VECTOR))


def _broadcast(scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    first = builder().insert_element(empty, scalar, I32(0))
    return builder().shuffle_vector(first, empty, INTEGERS(None))


class Pointer(Value):
    """An address of floats. Indexing loads or stores a vector."""

    @staticmethod
    def at(address: Any) -> Pointer:
        return Pointer(to_pointer(builder(), address, F32))

    def __add__(self, offset: Int | int) -> Pointer:
        return Pointer(builder().gep(self.ir, [Int.of(offset).ir]))

    def __getitem__(self, offset: Int | int) -> Vector:
        return Vector(builder().load((self + offset)._to(VECTOR), align=4))

    def __setitem__(self, offset: Int | int, value: Vector) -> None:
        builder().store(value.ir, (self + offset)._to(VECTOR), align=4)

    def splat(self, offset: Int | int) -> Vector:
        """Load one float into every lane."""
        return Vector(_broadcast(builder().load((self + offset).ir)))

    def gather(self, offsets: list[Int]) -> Vector:
        """Load a float for each lane, from these offsets in bytes."""
        values = VECTOR(None)
        for lane, offset in enumerate(offsets):
            place = builder().bitcast(builder().gep(self._to(I8), [offset.ir]), F32.as_pointer())
            values = builder().insert_element(values, builder().load(place, align=1), I32(lane))
        return Vector(values)

    def store_float(self, offset: Int | int, source: Pointer) -> None:
        """Copy one float."""
        builder().store(builder().load(source.ir), (self + offset).ir)

    def integer(self, offset: Int | int) -> Int:
        """Load the 32-bit integer that is stored in place of a float."""
        return Int(builder().sext(builder().load((self + offset)._to(I32)), I64))

    def store_bytes(self, index: Int, whole_numbers: Vector) -> None:
        """Store each lane as one byte. The index counts bytes."""
        kind = ir.VectorType(I8, LANES)
        packed = builder().trunc(builder().fptosi(whole_numbers.ir, INTEGERS), kind)
        builder().store(packed, builder().bitcast(builder().gep(self._to(I8), [index.ir]), kind.as_pointer()), align=1)

    def store_mask(self, index: Int, values: Pointer) -> None:
        """Store a bit for each of MASK_GROUP floats, set if it is positive or NaN."""
        group = ir.VectorType(F32, MASK_GROUP)
        positive = builder().fcmp_unordered(">", builder().load(values._to(group), align=4), group(None))
        builder().store(builder().bitcast(positive, MASK), builder().gep(self._to(MASK), [index.ir]))

    def load_mask(self, index: Int) -> Int:
        return Int(builder().zext(builder().load(builder().gep(self._to(MASK), [index.ir])), I64))

    def prefetch(self, offset: Int | int, level: int = 1) -> None:
        """Ask for a line in the cache of that level. Any address will do, even an invalid one."""
        line = (self + offset)._to(I8)
        call_function(builder(), "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))

    def _to(self, kind: Any) -> Any:
        return builder().bitcast(self.ir, kind.as_pointer())


class Accumulator:
    """A vector that a `loop` adds to or changes. It lives in a register, and starts from zero."""

    def __init__(self, kind: type[Vector | Words] = Vector) -> None:
        zero = kind.of(0)
        self._kind, self._slot = kind, _variable(zero.ir.type)
        self.set(zero)

    def get(self) -> Any:
        return self._kind(builder().load(self._slot))

    def set(self, value: Vector | Words) -> None:
        builder().store(value.ir, self._slot)

    def add(self, value: Vector | Words) -> None:
        self.set(self.get() + value)


def _variable(kind: Any, count: int | None = None) -> Any:
    """Emit space on the stack. In the first block it is reserved only once, and LLVM can keep it in registers."""
    with builder().goto_entry_block():
        return builder().alloca(kind, count)


def _is_true(condition: Int) -> Any:
    return builder().icmp_signed("!=", condition.ir, I64(0))


def select[V: Value](condition: Int, if_true: V, if_false: V) -> V:
    return type(if_true)(builder().select(_is_true(condition), if_true.ir, if_false.ir))


def transposed(rows: list[Vector]) -> list[Vector]:
    """Return a square's columns. Each round swaps the off-diagonal halves of blocks twice as large as the last."""
    rows, step = rows.copy(), 1
    while step < LANES:
        lower = [lane + LANES - step if lane & step else lane for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & step):
            pair = rows[row].ir, rows[row + step].ir
            for half in (0, step):
                picks = INTEGERS([lane + half for lane in lower])
                rows[row + half] = Vector(builder().shuffle_vector(*pair, picks))
        step *= 2
    return rows


def stack(floats: int) -> Pointer:
    """Return uninitialised floats that last for the routine."""
    array = _variable(F32, floats)
    array.align = 64
    return Pointer(array)


def table(values: Iterable[float]) -> Pointer:
    """Return constants to look up at run time."""
    constant = ir.Constant.literal_array([F32(float(value)) for value in values])
    stored = ir.GlobalVariable(builder().module, constant.type, builder().module.get_unique_name("table"))
    stored.linkage, stored.global_constant, stored.initializer = "internal", True, constant
    return Pointer(builder().bitcast(stored, F32.as_pointer()))


def keep_order() -> None:
    """Stop LLVM from moving loads up past this point, where it would run out of registers to hold them."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@contextmanager
def loop(start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
    """Run the body of a `with` as a loop at run time, and yield its index."""
    index = _variable(I64)
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().store(Int.of(start).ir, index)
    builder().branch(test)
    builder().position_at_end(test)
    value = builder().load(index)
    builder().cbranch(builder().icmp_signed("<", value, Int.of(stop).ir), body, end)
    builder().position_at_end(body)
    yield Int(value)
    builder().store(builder().add(value, I64(step), flags=("nsw",)), index)
    builder().branch(test)
    builder().position_at_end(end)


@contextmanager
def when(condition: Int) -> Iterator[None]:
    """Run the body of a `with` only if the condition holds at run time."""
    with builder().if_then(_is_true(condition)):
        yield


def cases(value: Int, options: Iterable[int]) -> Iterator[int]:
    """Write the body of a `for` once for each option; at run time `value` picks one."""
    end = builder().append_basic_block()
    switch = builder().switch(value.ir, end)
    for option in options:
        block = builder().append_basic_block()
        switch.add_case(I64(option), block)
        builder().position_at_end(block)
        yield option
        builder().branch(end)
    builder().position_at_end(end)


class Routine:
    """Vector code that a kernel calls with an integer for each of the `Int`s and `Pointer`s that `write` takes."""

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self.__name__ = f"vggnet_{write.__module__.rpartition('.')[2]}_{write.__name__}"
        ROUTINES.append(self)

    def __call__(self, *arguments: int) -> None:
        raise TypeError("only a kernel can call a routine")

    def define(self, module: Any) -> None:
        """Write the routine into an LLVM module."""
        parameters = inspect.signature(self._write, eval_str=True).parameters.values()
        wrappers = [Pointer.at if parameter.annotation is Pointer else Int for parameter in parameters]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(wrappers)), self.__name__)
        _builder.set(ir.IRBuilder(function.append_basic_block()))
        self._write(*(wrap(argument) for wrap, argument in zip(wrappers, function.args, strict=True)))
        builder().ret_void()


def routine(write: Callable[..., None]) -> Routine:
    """Make `write` callable from a kernel."""
    return Routine(write)
