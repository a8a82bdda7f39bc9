"""Terms as SMT-LIB text: exactly, in bit vectors just wide enough; or in integers, where products are easier."""

from __future__ import annotations

from lanewise.specs.types import is_power_of_two

from .terms import Term, Value, bounds, walk

CONDITIONS = ("negative", "zero", "not", "all")
_BIT_OPERATORS = {"product": "bvmul", "and": "bvand", "or": "bvor", "xor": "bvxor"}


def _signed_width(*values: Value) -> int:
    return 1 + max((end if end >= 0 else ~end).bit_length() for value in values for end in bounds(value))


def width(value: Value) -> int:
    """The bits that hold the value: as unsigned if it is never negative, else in two's complement."""
    return max(_signed_width(value) - (bounds(value)[0] >= 0), 1)


def number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


class Script:
    """The text that asserts a condition, and the solver's name for each unknown."""

    def __init__(self, condition: Value) -> None:
        self.lines: list[str] = []
        self.names: dict[Term, str] = {}
        self._written: dict[tuple[Term, int], str] = {}
        self._bindings: list[str] = []
        self._facts: list[str] = []
        # Operands first, so that a long chain of terms never recurses deeply.
        for term in walk(condition):
            self._prepare(term)
        goal = self._condition(condition)
        self._finish()
        body = f"(and true {' '.join(self._facts)} {goal})"
        self.text = f"{''.join(self.lines)}(assert {''.join(self._bindings)}{body}{')' * len(self._bindings)})"

    def _prepare(self, term: Term) -> None:
        raise NotImplementedError

    def _test(self, operator: str, operand: Term) -> str:
        raise NotImplementedError

    def _finish(self) -> None:
        """Adds the facts that take the whole question to work out."""

    def _declare(self, sort: str) -> str:
        name = f"x{len(self.lines)}"
        self.lines.append(f"(declare-const {name} {sort})")
        return name

    def _bind(self, key: tuple[Term, int], text: str) -> str:
        name = self._written[key] = f"t{len(self._bindings)}"
        self._bindings.append(f"(let (({name} {text})) ")
        return name

    def _condition(self, term: Value) -> str:
        if not isinstance(term, Term):
            return "true" if term else "false"
        if known := self._written.get((term, 0)):
            return known
        if term.operator in ("all", "not"):
            text = f"({'and' if term.operator == 'all' else 'not'} {' '.join(map(self._condition, term.operands))})"
        elif term.operator in CONDITIONS:
            text = self._test(term.operator, term.operands[0])
        else:
            text = f"(not {self._test('zero', term)})"
        return self._bind((term, 0), text)


class BitVectors(Script):
    def _prepare(self, term: Term) -> None:
        if term.operator == "unknown":
            size = width(term)
            name = self.names[term] = self._written[term, size] = self._declare(f"(_ BitVec {size})")
            at_most = "bvule" if term.low >= 0 else "bvsle"
            self._facts.append(f"({at_most} {self._bits(term.low, size)} {name})")
            self._facts.append(f"({at_most} {name} {self._bits(term.high, size)})")
        elif term.operator in CONDITIONS:
            self._condition(term)

    def _test(self, operator: str, operand: Term) -> str:
        size = width(operand)
        return f"({'=' if operator == 'zero' else 'bvslt'} {self._bits(operand, size)} (_ bv0 {size}))"

    def _bits(self, value: Value, size: int) -> str:
        """The low `size` bits of the value."""
        if not isinstance(value, Term):
            return f"(_ bv{value % (1 << size)} {size})"
        return self._written.get((value, size)) or self._bind((value, size), self._compute(value, size))

    def _compute(self, term: Term, size: int) -> str:
        natural = width(term)
        if size > natural:
            return f"((_ {'zero' if term.low >= 0 else 'sign'}_extend {size - natural}) {self._bits(term, natural)})"
        operator, operands = term.operator, term.operands
        if operator == "unknown":
            return f"((_ extract {size - 1} 0) {self.names[term]})"
        if operator == "sum":
            text = self._bits(operands[0], size)
            for coefficient, monomial in operands[1]:
                scaled = self._scaled(abs(coefficient), monomial, size)
                text = f"({'bvadd' if coefficient > 0 else 'bvsub'} {text} {scaled})"
            return text
        if operator in _BIT_OPERATORS:
            return f"({_BIT_OPERATORS[operator]} {' '.join(self._bits(operand, size) for operand in operands)})"
        if operator == "choose":
            return (
                f"(ite {self._condition(operands[0])} {self._bits(operands[1], size)} {self._bits(operands[2], size)})"
            )
        if operator in CONDITIONS:
            return f"(ite {self._condition(term)} #b1 #b0)"
        return self._division(operator, operands[0], operands[1], size)

    def _scaled(self, coefficient: int, monomial: Term, size: int) -> str:
        zeros = (coefficient & -coefficient).bit_length() - 1
        if zeros >= size:
            return self._bits(0, size)
        text = self._bits(monomial, size - zeros)
        if coefficient >> zeros != 1:
            text = f"(bvmul {self._bits(coefficient >> zeros, size - zeros)} {text})"
        return f"(concat {text} (_ bv0 {zeros}))" if zeros else text

    def _division(self, operator: str, a: Value, b: Value, size: int) -> str:
        if isinstance(b, int) and is_power_of_two(b):
            shift = b.bit_length() - 1
            if operator == "mod":
                return self._bits(a, size)
            return f"((_ extract {size + shift - 1} {shift}) {self._bits(a, size + shift)})"
        natural = bounds(a)[0] >= 0 and bounds(b)[0] >= 0
        wide = max(size, width(a), width(b)) if natural else max(size, _signed_width(a, b) + 1)
        x, y, zero = self._bits(a, wide), self._bits(b, wide), self._bits(0, wide)
        if operator == "mod":
            text = f"({'bvurem' if natural else 'bvsmod'} {x} {y})"
        else:
            quotient = f"(bvudiv {x} {y})" if natural else f"(bvsdiv (bvsub {x} (bvsmod {x} {y})) {y})"
            text = f"(ite (= {y} {zero}) {zero} {quotient})"
        return f"((_ extract {size - 1} 0) {text})"


class Integers(Script):
    """Bitwise results are left free within their bounds. So `unsat` holds for the term, and a model may not."""

    def _prepare(self, term: Term) -> None:
        operator, operands = term.operator, term.operands
        if operator in CONDITIONS:
            self._bind((term, 1), f"(ite {self._condition(term)} 1 0)")
        elif operator == "sum":
            scaled = " ".join(f"(* {self._number(c)} {self._number(monomial)})" for c, monomial in operands[1])
            self._bind((term, 1), f"(+ {self._number(operands[0])} {scaled})")
        elif operator == "product":
            self._bind((term, 1), f"(* {' '.join(map(self._number, operands))})")
        elif operator == "choose":
            self._bind((term, 1), f"(ite {self._condition(operands[0])} {' '.join(map(self._number, operands[1:]))})")
        elif operator in ("div", "mod"):
            a, b = map(self._number, operands)
            text = f"({operator} {a} {b})"
            if bounds(operands[1])[0] < 0:  # SMT-LIB's remainder is never negative
                mirrored = f"({operator} (- {a}) (- {b}))"
                text = f"(ite (> {b} 0) {text} {mirrored if operator == 'div' else f'(- {mirrored})'})"
            self._bind((term, 1), f"(ite (= {b} 0) {a if operator == 'mod' else 0} {text})")
        else:
            name = self._written[term, 1] = self._declare("Int")
            self._facts.append(f"(<= {self._number(term.low)} {name} {self._number(term.high)})")
            if operator == "unknown":
                self.names[term] = name
            elif (step := term.ones & -term.ones) > 1:
                self._facts.append(f"(= (mod {name} {step}) 0)")

    def _test(self, operator: str, operand: Term) -> str:
        return f"({'=' if operator == 'zero' else '<'} {self._number(operand)} 0)"

    def _number(self, value: Value) -> str:
        return self._written[value, 1] if isinstance(value, Term) else number(value)
