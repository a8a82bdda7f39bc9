"""Python functions that write LLVM vector code. Importing this loads numba.

Such a function runs once, on `Simd`s, when its caller is compiled. Its own `for` and `if` are settled then; `loop`,
`when` and `either` stay in the code. That compiles many times faster than the same code typed by numba.

Operators work lane by lane, a scalar stands for a vector of it, and integers are signed. Addresses are plain integers,
and nothing checks them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from lanewise.sim.numerics.compiled import intrinsic

BYTE, SHORT, WORD, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_BITS = {BYTE: 8, SHORT: 16, WORD: 32, LONG: 64, HALF: 16, FLOAT: 32, DOUBLE: 64}


def _cpu() -> tuple[str, list[str]]:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, features.split(",")


def vector_bytes() -> int:
    """Two registers, which gives the CPU twice the independent work. LLVM splits a vector to fit."""
    return 128 if "+avx512bw" in _cpu()[1] else 64


def cpu_converts_halves() -> bool:
    """Whether `HALF` may be converted. Without the instruction, LLVM calls a library that may not be there."""
    triple, features = _cpu()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[[Simd, Any], Simd]:
    def apply(self: Simd, other: Any) -> Simd:
        left, right = _alike(other, self) if reflected else _alike(self, other)
        return self.made(getattr(self.builder, on_floats if left.is_float else on_integers)(left.llvm, right.llvm))

    return apply


def _comparison(sign: str) -> Callable[[Simd, Any], Simd]:
    def apply(self: Simd, other: Any) -> Simd:
        left, right = _alike(self, other)
        compare = self.builder.fcmp_ordered if left.is_float else self.builder.icmp_signed
        return self.made(compare(sign, left.llvm, right.llvm))

    return apply


class Simd:
    """A scalar or a vector of the code that is being written."""

    def __init__(self, builder: Any, llvm: Any) -> None:
        self.builder, self.llvm = builder, llvm
        self.count: int = getattr(llvm.type, "count", 0)  # 0 for a scalar
        self.element = llvm.type.element if self.count else llvm.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __floordiv__ = _operator("sdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> Simd:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the code runs; use `when`, `either` or `where`")

    def made(self, llvm: Any) -> Simd:
        return Simd(self.builder, llvm)

    def like(self, other: Simd | float) -> Simd:
        """`other` in the type of this value."""
        if not isinstance(other, Simd):
            other = self.made(self.element(other))
        if other.count == self.count:
            return other.to(self.element)
        one = self.builder.insert_element(ir.VectorType(self.element, 1)(None), other.to(self.element).llvm, WORD(0))
        return self.made(one).pick([0] * self.count)

    def view(self, element: Any) -> Simd:
        """The same bits as other elements."""
        return self.made(
            self.builder.bitcast(self.llvm, _type(element, self.count * _BITS[self.element] // _BITS[element]))
        )

    def to(self, element: Any) -> Simd:
        """The same numbers as other elements. A float is truncated to an integer, which it must fit."""
        if element == self.element:
            return self
        to_integer, wider = isinstance(element, ir.IntType), _BITS[element] > _BITS[self.element]
        if self.is_float:
            how = "fptosi" if to_integer else "fpext" if wider else "fptrunc"
        else:
            how = "sitofp" if not to_integer else "sext" if wider else "trunc"
        return self.made(getattr(self.builder, how)(self.llvm, _type(element, self.count)))

    def unsigned(self) -> Simd:
        """These integers as `LONG`, with no sign."""
        return self.made(self.builder.zext(self.llvm, _type(LONG, self.count)))

    def numbered(self, count: int, step: int = 1) -> Simd:
        """A vector that starts from this scalar."""
        return self + self.made(ir.VectorType(self.element, count)([i * step for i in range(count)]))

    def pick(self, lanes: Iterable[int], second: Simd | None = None) -> Simd:
        """Some lanes of this vector, which `second` continues."""
        picks = [int(lane) for lane in lanes]
        other = self if second is None else second
        return self.made(self.builder.shuffle_vector(self.llvm, other.llvm, ir.VectorType(WORD, len(picks))(picks)))

    def any(self) -> Simd:
        """Of a comparison's lanes."""
        return ~self.made(self.builder.bitcast(self.llvm, ir.IntType(self.count or 1))).equals(0)

    def truncated(self) -> Simd:
        """Floats without their fractions."""
        kind = self.llvm.type
        return self.made(_call(self, f"llvm.trunc.v{self.count}f{_BITS[self.element]}", kind, self.llvm))


class Buffer(Simd):
    """A contiguous array, whose value is its address."""

    def __init__(self, context: Any, builder: Any, kind: Any, llvm: Any) -> None:
        if kind.layout != "C":
            raise TypeError("an array must be contiguous")
        array = context.make_array(kind)(context, builder, llvm)
        super().__init__(builder, builder.ptrtoint(array.data, LONG))
        self.size, self.shape = self.made(array.nitems), [*map(self.made, cgutils.unpack_tuple(builder, array.shape))]
        self.item = context.get_data_type(kind.dtype)
        self.itemsize = _BITS[self.item] // 8

    def __getitem__(self, index: Simd | int) -> Simd:
        return self.read(index, 0)

    def read(self, index: Simd | int, count: int) -> Simd:
        """A vector, from a place in the flattened array."""
        return load(self + index * self.itemsize, self.item, count)

    def __setitem__(self, index: Simd | int, value: Simd) -> None:
        store(self + index * self.itemsize, value.to(self.item))


def _type(element: Any, count: int) -> Any:
    return ir.VectorType(element, count) if count else element


def _alike(left: Any, right: Any) -> tuple[Simd, Simd]:
    leads = isinstance(left, Simd) and (not isinstance(right, Simd) or left.count >= right.count)
    return (left, left.like(right)) if leads else (right.like(left), right)


def _call(near: Simd, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return near.builder.call(cgutils.get_or_insert_function(near.builder.module, kind, name), arguments)


def where(condition: Simd, chosen: Simd | float, other: Simd | float) -> Simd:
    first, second = _alike(chosen, other)
    return condition.made(condition.builder.select(condition.llvm, first.llvm, second.llvm))


def maximum(left: Simd, right: Simd | float) -> Simd:
    return where(left > right, left, right)


def minimum(left: Simd, right: Simd | float) -> Simd:
    return where(left < right, left, right)


def joined(parts: Sequence[Simd]) -> Simd:
    """A power of two of vectors, end to end."""
    while len(parts) > 1:
        parts = [one.pick(range(2 * one.count), other) for one, other in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def load(address: Simd, element: Any, count: int = 0) -> Simd:
    builder = address.builder
    return address.made(builder.load(builder.inttoptr(address.llvm, _type(element, count).as_pointer()), align=1))


def looked_up(table: Simd, size: int, places: Simd) -> Simd:
    """Words from a table, at places that wrap round. Both counts are powers of two, from 32 and 16 up."""
    builder, kind = table.builder, places.llvm.type
    if "+avx512f" not in _cpu()[1]:
        found = kind(None)
        for lane in map(WORD, range(places.count)):
            place = table.made(builder.extract_element(places.llvm, lane)) & size - 1
            found = builder.insert_element(found, load(table + 4 * place, WORD).llvm, lane)
        return table.made(found)
    if places.count > 16:
        return joined([looked_up(table, size, places.pick(range(i, i + 16))) for i in range(0, places.count, 16)])
    if size > 32:
        low, high = (looked_up(table + 2 * size * half, size // 2, places) for half in range(2))
        return where((places & size // 2).equals(0), low, high)
    low, high = (load(table + 2 * size * half, WORD, 16) for half in range(2))
    return table.made(_call(table, "llvm.x86.avx512.vpermi2var.d.512", kind, low.llvm, places.llvm, high.llvm))


def store(address: Simd, value: Simd) -> None:
    address.builder.store(value.llvm, address.builder.inttoptr(address.llvm, value.llvm.type.as_pointer()), align=1)


def copy_bytes(to: Simd, source: Simd, size: Simd) -> None:
    ends = [to.builder.inttoptr(address.llvm, cgutils.voidptr_t) for address in (to, source)]
    cgutils.raw_memmove(to.builder, *ends, size.llvm, 1)


def prefetch(address: Simd, size: int) -> None:
    """Asks for bytes to be brought into the cache. Any address will do."""
    for line in range(0, size, 64):
        pointer = address.builder.inttoptr((address + line).llvm, cgutils.voidptr_t)
        _call(address, "llvm.prefetch.p0", ir.VoidType(), pointer, WORD(0), WORD(3), WORD(1))  # read, keep near, data


class Mutable:
    """A value that loops and branches may change."""

    def __init__(self, first: Simd) -> None:
        self._first, self._slot = first, cgutils.alloca_once_value(first.builder, first.llvm)

    @property
    def value(self) -> Simd:
        return self._first.made(self._first.builder.load(self._slot))

    @value.setter
    def value(self, new: Simd) -> None:
        new.builder.store(new.llvm, self._slot)


def loop(stop: Simd, start: Simd | int = 0, step: Simd | int = 1) -> Iterator[Simd]:
    """`for i in loop(n)` writes its body once. LLVM does not unroll it, which would mostly cost time to compile."""
    builder, index = stop.builder, Mutable(stop.like(start))
    body, end = builder.append_basic_block("loop"), builder.append_basic_block("looped")
    builder.cbranch((stop > start).llvm, body, end)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    builder.cbranch((index.value < stop).llvm, body, end).set_metadata("llvm.loop", hints)
    builder.position_at_end(end)


def when(condition: Simd) -> Any:
    """`with when(condition):`"""
    return condition.builder.if_then(condition.llvm)


def either(condition: Simd, likely: bool | None = None) -> Iterator[bool]:
    """`for holds in either(condition)` writes its body twice, as the two arms of a branch."""
    with condition.builder.if_else(condition.llvm, likely) as arms:
        for holds, arm in zip((True, False), arms, strict=True):
            with arm:
                yield holds


def written(function: Callable[..., Simd | None]) -> Any:
    """Lets compiled code call such a function with one tuple, and get an integer. Its items are arrays and integers."""

    def emit(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        values = [
            Buffer(context, builder, kind, value)
            if isinstance(kind, types.Array)
            else Simd(builder, context.cast(builder, value, kind, types.int64))
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
        ]
        result = function(*values)
        return LONG(0) if result is None else builder.zext(result.llvm, LONG)

    return intrinsic(lambda typing, arguments: (types.int64(arguments), emit))
