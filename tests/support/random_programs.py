"""Random Python functions of one integer, full of branches and loops, run by Python and as kernels.

Plain programs have numbers and one list, and must compile. The others also keep state in objects, closures, iterators
and containers that they alias. Those may be refused, with a line.
"""

import linecache
import random
import re
from functools import partial

import numpy as np

import lanewise as lw

from .kernels import run

VARIABLES = ["a", "b", "c", "cells[0]", "cells[1]"]

MODULE = """\
import collections, dataclasses, functools, itertools, types

class Plain:
    shared = 0
    def __init__(self, n, items):
        self.n, self.items = n, items
    def bump(self, by):
        if by & 1:
            self.n = (self.n + by) % 50
        return self.n
    @property
    def twice(self):
        return 2 * self.n
    def __iadd__(self, by):
        self.items[1] = by % 11
        return self

@dataclasses.dataclass(slots=True)
class Slotted:
    n: int
    items: list

TABLE, CALLS = [4, 5], 0

def counted(by):
    global CALLS
    CALLS = (CALLS + by) % 30
    return CALLS

def remembered(by, memory=[0]):
    memory[0] = (memory[0] + by) % 40
    return memory[0]

def counter():
    try:
        count = 0
    finally:
        pass
    def step(by):
        nonlocal count
        try:
            count = (count + by) % 20
            return count
        finally:
            pass
    return step

def numbers():
    yield from itertools.count(3)

def pick(which, one, other):
    if which & 1:
        return one
    return other
"""

# What each topic sets up, the numbers that it adds, and its statements: {v} is a value and {t} a variable.
TOPICS = [
    (
        "p, q, r = [1, 2], [3, x % 4], [5, 6]",
        "p[0] p[1] q[0] q[1] r[0]",
        "p, q = q, p; r = p; r = [{v}, 1]; q = list(p); p = q[::-1]; r = p if {v} & 1 else q; p = pick({v}, q, r); "
        "p.reverse(); q[:] = r; p.append({v}) or p.pop(0); {t} = int(p is q); {t} = sum(r) % 9; r[0] += 1",
    ),
    (
        "grid = [[1, 2], [3, 4]]; row = grid[0]; pair = (grid[1], 7)",
        "grid[0][0] grid[1][1] row[0] pair[0][1]",
        "grid.reverse(); row = grid[1]; grid[0] = row; grid[1] = [{v}, 2]; grid = [row, pair[0]]; pair = (row, {v}); "
        "row = grid[0] if {v} > 2 else grid[1]; grid = [list(each) for each in grid]; {t} = pair[1]",
    ),
    (
        "d, e = dict(u=1, w=2), collections.Counter(u=3, w=4); f = d",
        "d['u'] d['w'] e['u'] f['w']",
        "f = dict(d); f = d; d, f = f, d; d.update(u={v}); d['u'] = d.pop('u'); {t} = list(d.values())[0]; "
        "{t} = {{1: 5}}.get({v}, 0); {t} = int({v} in {{1, 2}}); f = pick({v}, d, f); {t} = len({{{v}, 1}})",
    ),
    (
        "o, s, n = Plain(1, [2, 3]), Slotted(4, [5, 6]), types.SimpleNamespace(n=7); same = o",
        "o.n s.n n.n same.n o.items[0] s.items[1] Plain.shared",
        "{t} = o.bump({v}); {t} = same.twice; o.items, s.items = s.items, o.items; s.items = o.items; o += {v}; "
        "same = Plain({v}, s.items); setattr(s, 'n', {v}); s = dataclasses.replace(s); vars(o).update(n={v}); "
        "{t} = o.shared; o.extra = {v}; {t} = getattr(o, 'extra', 3)",
    ),
    (
        "step = counter(); add = functools.partial(remembered, memory=[1]); get = lambda: a + cells[0]",
        "TABLE[0] TABLE[1]",
        "{t} = step({v}); {t} = counted({v}); {t} = CALLS; {t} = remembered({v}); {t} = add({v}); {t} = get() % 9; "
        "{t} = (lambda kept=cells: kept[1])(); {t} = (cells, local({v}))[0][0]; {t} = local({v}); cells = [{v}, 0]",
    ),
    (
        "it, made, lazy = iter(range(9999)), numbers(), (b + k for k in range(9999)); "
        "queue = collections.deque([1, 2])",
        "queue[0] queue[1]",
        "{t} = next(it) % 9; {t} = next(made) % 9; {t} = next(lazy) % 9; it = iter(range(5, 9999)); queue.rotate(); "
        "{t} = sum(u * w for u, w in zip(cells, it)) % 9; {t} = int(any(local(k) > c for k in range(2))); "
        "{t} = int(0 < {v} < local(1)); {t} = sum(k + u for k, u in enumerate(cells)) % 9",
    ),
]
LOCAL = ["def local(by):", "    nonlocal c", "    c = (c + by) % 13", "    cells[1] = c", "    return c"]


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


def _block(generator, names, depth, in_loop, variables=VARIABLES, statements=()):
    lines = []
    for _ in range(generator.randint(1, 3)):
        kind = generator.choice(["set", "set", "swap", "leave"] + ["if", "if", "for", "while"] * (depth > 0))
        kind = "topic" if statements and generator.random() < 0.4 else kind
        counter = f"i{depth}"
        if kind == "topic":
            value = generator.choice([f"(({_value(generator, names)}) % 7)", "3"])
            lines.append(generator.choice(statements).format(v=value, t=generator.choice("abc")))
        elif kind == "set":
            value, target = _value(generator, names), generator.choice(variables)
            lines.append(f"{target} = ({value}) % {generator.choice([2, 4, 64, 97])} - {generator.choice([0, 0, 9])}")
        elif kind == "swap":
            lines.append("{0}, {1} = {1}, {0}".format(*generator.sample(variables, 2)))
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
            inner = partial(_block, generator, variables=variables, statements=statements)
            body = inner(names + [counter] * (kind != "if"), depth - 1, in_loop or kind != "if")
            lines += head + [f"    {line}" for line in body]
            if generator.random() < 0.3:
                lines += ["else:", *(f"    {line}" for line in inner(names, depth - 1, in_loop))]
    return lines


def _text(seed, stateful):
    generator = random.Random(seed)
    body, variables, statements = ["a, b, c, cells = x, 0, 1, [2, x % 3]"], list(VARIABLES), []
    result = "a + 100 * b + 10000 * c + 7 * cells[0] - 1000 * cells[1]"
    if stateful:
        body += LOCAL
        for setup, places, forms in generator.sample(TOPICS, generator.choice([1, 1, 2])):
            body.append(setup)
            variables += places.split()
            statements += forms.split("; ")
        result += "".join(f" + {3 + 8 * n} * {each}" for n, each in enumerate(generator.sample(variables, 3)))
    for _ in range(1 + stateful):
        body += _block(generator, ["x", *variables], 3 - stateful, False, variables, statements)
    return MODULE * stateful + "def program(x):\n" + "".join(f"    {line}\n" for line in [*body, f"return {result}"])


def check_random_program(seed, stateful=False, run=run):
    """Whether it compiled. Even seeds are compiled from their source, and odd ones from their bytecode."""
    text, file = _text(seed, stateful), f"<program {seed}>"
    if seed % 2 == 0:
        linecache.cache[file] = len(text), None, text.splitlines(True), file
    code = compile(text, file, "exec")

    def fresh():
        """Each thread starts from the module as it was written."""
        exec(code, namespace := {"__name__": "program"})
        return namespace["program"]

    @lw.kernel
    def apply(x: lw.i32[32], out: lw.i32[2, 32], first: lw.const, second: lw.const):
        out[0, lw.lane_id()], out[1, lw.lane_id()] = first(x[lw.lane_id()]), second(lw.lane_id())

    x, out = np.arange(-9, 23, dtype=np.int32), np.zeros((2, 32), np.int32)
    try:
        run(apply, 1, x, out, fresh(), fresh())
    except lw.LanewiseError as error:
        is_internal = re.match(r"\w+Error", str(error))
        assert stateful and not is_internal and re.search(rf"at {file}:\d+", str(error)), f"{error}\n{text}"
        return False
    assert out.tolist() == [[fresh()(value) for value in row] for row in (x.tolist(), range(32))], text
    return True
