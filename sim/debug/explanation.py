"""How one element of a matrix product was summed, as data and as text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from lanewise.specs.host import methods_in_default_mode

from .threads import ranges

_CUT_BITS_SHOWN = 12
_BITS = "bits kept|cut"
_OPTIONAL = ("a", "b", "scales")  # columns that are left out when they are empty


@dataclass(frozen=True)
class Addend:
    """A product, or with no k the value that its step starts from."""

    k: int | None
    a: float | None
    b: float | None
    value: float
    kept: float
    scale: float | None = None  # the product of its two block scales, which `value` includes
    count: int = 1  # if more, it is the sum of so many products from k on

    @property
    def ks(self) -> str:
        return "+" if self.k is None else ranges(range(self.k, self.k + self.count))

    @property
    def cut(self) -> float:
        return self.value - self.kept if math.isfinite(self.value) else 0


@dataclass(frozen=True)
class Addition:
    """Terms that are added exactly and rounded once. A tensor core first cuts them to multiples of 2^`unit`."""

    title: str
    terms: tuple[Addend, ...]
    result: float
    exponent: int | None = None  # that the terms are aligned to
    unit: int | None = None

    @property
    def total(self) -> float:
        return sum(term.kept for term in self.terms)


@methods_in_default_mode
@dataclass(frozen=True, repr=False)
class SumExplanation:
    title: str
    result: np.generic
    exact: Fraction | None  # of the operands as they were given; None if one is not finite
    steps: tuple[Addition, ...]
    notes: tuple[str, ...]
    elsewhere: dict[tuple[str, str], np.generic]  # by architecture and instruction

    def __repr__(self) -> str:
        lines = [f"{self.title} = {_with_bits(self.result)}", *(f"note: {note}" for note in self.notes)]
        for number, step in enumerate(self.steps, 1):
            lines += ["", *_step_lines(number, step)]
        lines.append("")
        if self.exact is not None:
            lines.append(f"exact: {_number(self.exact)}{self._error(self.result)}")
        alike: dict[bytes, list[tuple[str, str]]] = {}
        for key, value in self.elsewhere.items():
            alike.setdefault(value.tobytes(), []).append(key)
        for bits, keys in alike.items():
            text = "the same" if bits == self.result.tobytes() else _with_bits(self.elsewhere[keys[0]])
            lines.append(f"{', '.join(' '.join(key) for key in keys)}: {text}")
        return "\n".join(lines).rstrip()

    def _error(self, value: np.generic) -> str:
        if self.exact is None or not math.isfinite(number := value.item()):
            return ""
        if (error := Fraction(number) - self.exact) == 0:
            return ", which the result equals"
        if not isinstance(value, np.floating):
            return f"; the result is off by {error}"
        info = np.finfo(value.dtype)
        exponent = max(math.frexp(number)[1] - 1 if number else info.minexp, info.minexp)
        ulps = error / Fraction(2) ** (exponent - info.nmant)
        return f"; the result is off by {_number(error, 3)}" + (f" ({_number(ulps, 3)} ulp)" if number else "")


def _number(value: float | Fraction | None, digits: int = 17) -> str:
    if value is None or isinstance(value, int):
        return "" if value is None else str(value)
    try:
        number = float(value)
    except OverflowError:
        number = math.inf if value > 0 else -math.inf
    return repr(number).removesuffix(".0") if digits == 17 else f"{number:.{digits}g}"


def _with_bits(value: np.generic) -> str:
    return f"{_number(value.item())} ({int(value.view(f'u{value.itemsize}')):#0{2 + 2 * value.itemsize}x})"


def _aligned_bits(term: Addend, exponent: int, unit: int, width: int) -> str:
    """The term in binary, with the point at the step's exponent after `width` bits and a bar where it is cut."""
    if not math.isfinite(term.value):
        return ""
    fraction = exponent - unit
    whole, rest = divmod(abs(Fraction(term.value)) * Fraction(2) ** (_CUT_BITS_SHOWN - unit), 1)
    digits = f"{whole:0{width + fraction + _CUT_BITS_SHOWN}b}"
    kept, cut = digits[:-_CUT_BITS_SHOWN], digits[-_CUT_BITS_SHOWN:]
    sign = "-" if term.value < 0 else "+"
    return f"{sign}{kept[:-fraction]}.{kept[-fraction:]}|{f'{cut}...' if rest else cut.rstrip('0')}"


def _step_lines(number: int, step: Addition) -> list[str]:
    title, rows = f"step {number}: {step.title}", [["k", "a", "b", "scales", "term"]]
    zeros = [term for term in step.terms if term.k is not None and term.value == 0]
    shown = [term for term in step.terms if term.k is None or term.value != 0]
    rows += [[term.ks, *(_number(x, 9) for x in (term.a, term.b, term.scale, term.value))] for term in shown]
    is_aligned = step.exponent is not None and step.unit is not None
    if step.exponent is not None and step.unit is not None:
        title += f", aligned to 2^{step.exponent} and cut to multiples of 2^{step.unit}"
        rows[0] += [_BITS, "lost"]
        width = max([2, *(math.frexp(t.value)[1] - step.exponent for t in shown if 0 < abs(t.value) < math.inf)])
        for row, term in zip(rows[1:], shown, strict=True):
            row += [_aligned_bits(term, step.exponent, step.unit, width), _number(term.cut, 3) if term.cut else ""]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or column[0] not in _OPTIONAL]
    columns = [
        tuple((str.ljust if column[0] == _BITS else str.rjust)(cell, max(map(len, column))) for cell in column)
        for column in columns
    ]
    lines = [title, *(("  " + "  ".join(cells)).rstrip() for cells in zip(*columns, strict=True) if shown)]
    if zeros:
        ks = ranges(sorted((term.k or 0) + i for term in zeros for i in range(term.count)))
        lines.append(f"  the products at k = {ks} {'are' if zeros[0].count == 1 else 'sum to'} zero")
    if not is_aligned:
        return [*lines, f"  gives {_number(step.result)}"]
    change = step.result - step.total
    rounding = f"rounding adds {_number(change, 3)}" if change and math.isfinite(change) else "rounding changes nothing"
    if math.isfinite(step.total) and not math.isfinite(step.result):
        rounding = "it overflows"
    return [*lines, f"  what is kept sums to {_number(step.total)}; {rounding}: {_number(step.result)}"]
