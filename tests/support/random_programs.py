"""Random Python functions of one integer, full of branches and loops, run by Python and as kernels."""

import linecache
import random

import numpy as np

import lanewise as lw

from .kernels import run

VARIABLES = ["a", "b", "c", "cells[0]", "cells[1]"]


def _value(generator, names):
    first, second, number = generator.choice(names), generator.choice(names), generator.choice([1, 2, 3, 4, 7, 8])
    forms = [f"{first} + {number}", f"{first} - {second}", f"{first} * {number} + {second}", f"{first} ^ {second}"]
    forms += [f"{first} // {number}", f"{first} % {number}", f"min({first}, {second})", f"{first} >> 1", str(number)]
    return generator.choice([*forms, f"({first} if {second} & 1 else {number})"])


def _condition(generator, names):
    tests = [
        f"{_value(generator, names)} {generator.choice(['<', '>=', '==', '!='])} {generator.choice([*names, 0, 5])}"
        for _ in "12"
    ]
    return generator.choice([tests[0], tests[0], " and ".join(tests), " or not ".join(tests)])


def _block(generator, names, depth, in_loop):
    lines = []
    for _ in range(generator.randint(1, 3)):
        kind = generator.choice(["set", "set", "swap", "leave"] + ["if", "if", "for", "while"] * (depth > 0))
        counter = f"i{depth}"
        if kind == "set":
            value, target = _value(generator, names), generator.choice(VARIABLES)
            lines.append(f"{target} = ({value}) % {generator.choice([2, 4, 64, 97])} - {generator.choice([0, 0, 9])}")
        elif kind == "swap":
            lines.append("{0}, {1} = {1}, {0}".format(*generator.sample(VARIABLES, 2)))
        elif kind == "leave":
            way = generator.choice([f"return {_value(generator, names)}"] + ["break", "continue"] * 2 * in_loop)
            lines += [f"if {_condition(generator, names)}:", f"    {way}"]
        else:
            bound = generator.choice(["3", "12", f"{generator.choice(names)} % 5"])
            head = {
                "if": [f"if {_condition(generator, names)}:"],
                "for": [f"for {counter} in range({generator.choice([bound, f'{bound}, -2, -2', f'1, {bound}, 3'])}):"],
                "while": [f"{counter} = 0", f"while {counter} < {bound}:", f"    {counter} += 1"],
            }[kind]
            body = _block(generator, names + [counter] * (kind != "if"), depth - 1, in_loop or kind != "if")
            lines += head + [f"    {line}" for line in body]
            if generator.random() < 0.3:
                lines += ["else:", *(f"    {line}" for line in _block(generator, names, depth - 1, in_loop))]
    return lines


def check_random_program(seed):
    """Even seeds are compiled from their source, and odd ones from their bytecode."""
    body = ["a, b, c, cells = x, 0, 1, [2, x % 3]", *_block(random.Random(seed), ["x", *VARIABLES], 3, False)]
    body.append("return a + 100 * b + 10000 * c + 7 * cells[0] - 1000 * cells[1]")
    text, file, namespace = "def program(x):\n" + "".join(f"    {line}\n" for line in body), f"<program {seed}>", {}
    if seed % 2 == 0:
        linecache.cache[file] = len(text), None, text.splitlines(True), file
    exec(compile(text, file, "exec"), namespace)
    program = namespace["program"]

    @lw.kernel
    def apply(x: lw.i32[32], out: lw.i32[2, 32]):
        out[0, lw.lane_id()], out[1, lw.lane_id()] = program(x[lw.lane_id()]), program(lw.lane_id())

    x, out = np.arange(-9, 23, dtype=np.int32), np.zeros((2, 32), np.int32)
    run(apply, 1, x, out)
    assert out.tolist() == [list(map(program, x.tolist())), list(map(program, range(32)))], text
