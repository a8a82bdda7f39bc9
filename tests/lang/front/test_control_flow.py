"""A function of one number is run by Python and as a kernel, both from its source and from its bytecode."""

import dataclasses
import math
import subprocess
import sys
import types

import numpy as np
import pytest

import lanewise as lw
from support.kernels import run
from support.random_programs import check_random_program

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def branches(x):
    if x < 0:
        y = -x
    elif x % 3 == 0 and not x > 20:
        y = 100
    elif 4 <= x < 8 or x in (11, 13):
        return x * x
    else:
        y = x if x & 1 else -1
    return y + (x and 7) + (x % 2 or 5)


@program
def collatz(x):
    x, steps = abs(x) + 1, 0
    while x != 1:
        steps += 1
        if x % 2:
            x = 3 * x + 1
            continue
        x //= 2
        if steps > 40:
            break
    else:
        steps += 1000
    return steps


@program
def nested_loops(x):
    total = 0
    for i in range(x, 20, 3):
        for j in range(i, 0, -2):
            if j == 7:
                break
            if (i + j) % 5 == 0:
                continue
            total += i * j
            if total > 900:
                return -total
        else:
            total += 1
    return total


@program
def roundings(x):
    return round(x / 4) + 10 * math.floor(x / 8) + 100 * math.ceil(x / 8) + int(x / -2) + divmod(x, 5)[1]


@program
def swapped_in_a_loop(x):
    a, b = 0, 1
    for _ in range(x):
        a, b = b, a + b
    return a


@program
def run_time_step(x):
    total = 0
    for i in range(x, -x, -1 - x % 3 if x > 0 else 2):
        total = total * 3 % 1001 + i
    return total


@program
def lists_and_closures(x):
    counts, calls = [0, 0], 0

    def bump(place, by=1):
        nonlocal calls
        calls += 1
        counts[place] += by

    for i in range(x % 7):
        if i % 2:
            bump(0, by=i)
        else:
            bump(1)
    first, *others = [count * 2 for count in counts if count is not None] + [calls]
    table = {"first": first, "last": (lambda *values: max(*values))(*others)}
    return table["first"] + 10 * table["last"] + sum(n * x for n in range(3)) + len(f"{3:>4}")


@program
def what_each_python_compiles_in_its_own_way(x):
    def scaled(value: int, factor: int = 3, *rest, **named) -> int:
        return value * factor + len(rest) + len(named)

    low, high, cells = 1, 3, [x, +x, -x, ~x]
    cells[low:high] = cells[high:], cells[:low]
    sizes = {low, high, *{n * n for n in range(high)}}
    table = {**{n: x + n for n in sizes if n not in cells[:0]}, "name": f"{low!r:>{high}}{high}"}
    total = scaled(*tuple(x + n for n in range(4)), **{"unused": None}) + scaled(x, factor=len(table["name"]))
    if any(x == n for n in sorted(sizes)) or all(x > n for n in (17, 20)):
        total += table[4]
    return total + cells[1][0] + cells[-1]


@program
def a_long_loop_that_has_to_unroll(x):
    powers = [x]
    for i in range(150):
        powers.append(powers[i] * 3 % 251)
    return powers[-1]


@program
def a_counter_after_its_long_loop(x):
    position = 0
    for _ in range(128):
        x = (x * 3 + position) % 101
        position += 4
    return x + position // 512


@program
def compile_time_loops(x):
    width, bits = 1000, 0
    while width > 1:
        width, bits = width // 2, bits + 1
    assert bits == 9
    assert x > -100 and x < 100
    return list(range(20))[bits] + x


@program
def endless_until_it_breaks(x):
    stage = 0
    while True:
        stage ^= 1
        x += 5
        if x > 30:
            break
    return 2 * x + stage


@dataclasses.dataclass
class Counter:
    value: object

    def add(self, amount):
        if amount > 2:
            self.value += amount


@program
def objects(x):
    counter = Counter(0)
    for i in range(x):
        counter.add(i)
    return counter.value


CELL_OF_ONE = [0]


@program
def global_lists_sets_and_iterators(x):
    CELL_OF_ONE[0], seen, numbers, table = 0, set(), iter(range(200)), np.zeros(1, int)
    for i in range(x):
        CELL_OF_ONE[0] += i
    for _ in range(90):
        x = (x * 3 + next(numbers)) % 101
    for i in range(90):
        x = x * 3 % 101
        seen.add(i)
        table[0] += 1
    return x + CELL_OF_ONE[0] + len(seen) + int(table[0])


def without_source(function):
    code = function.__code__.replace(co_filename="<stdin>")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def plain(function):
    """The function as it is written, without pytest's rewriting of its asserts."""
    with open(__file__, encoding="utf-8") as file:
        module = compile(file.read(), __file__, "exec")
    (code,) = (c for c in module.co_consts if getattr(c, "co_name", None) == function.__name__)
    return types.FunctionType(code, globals())


@pytest.mark.parametrize("form", ["source", "bytecode"])
@pytest.mark.parametrize("function", PROGRAMS)
def test_a_kernel_computes_what_python_does(function, form):
    helper = function if form == "source" else without_source(plain(function))

    @lw.kernel
    def apply(x: lw.i32[32], out: lw.i32[32]):
        out[lw.thread_id()] = helper(x[lw.thread_id()])

    x, out = np.arange(-6, 26, dtype=np.int32), np.zeros(32, np.int32)
    run(apply, 1, x, out)
    assert out.tolist() == [function(value) for value in x.tolist()]


def test_bytecode_that_cannot_be_translated_is_refused_by_name_and_line():
    namespace = {"lw": lw}
    exec(compile("def typed(out: lw.i32[1]):\n    out[0] = 1\n    import math\n", "<stdin>", "exec"), namespace)
    with pytest.raises(lw.LanewiseError, match=r"source of typed is not available.* IMPORT_NAME \(line 3\)"):
        lw.kernel(namespace["typed"])


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_computes_what_python_does(seed):
    check_random_program(seed)


TYPED = """\
import numpy as np, lanewise as lw
def clip(x):
    return x if x < 20 else 20

@lw.kernel
def typed(out: lw.i32[32]):
    total = 0
    for i in range(lw.lane_id()):
        total += clip(i)
    out[lw.lane_id()] = total

out = np.zeros(32, np.int32)
_ = lw.simulate(typed.launch(1, out))
print("last", out[-1])
"""


@pytest.mark.parametrize("options", [["-i"], ["-"]])
def test_a_kernel_typed_at_the_prompt_or_piped_in_works(options):
    result = subprocess.run([sys.executable, *options], input=TYPED, capture_output=True, text=True, timeout=120)
    assert f"last {sum(min(i, 20) for i in range(31))}" in result.stdout, result.stderr


CELL = "@lw.kernel\ndef cell(out: lw.f32[32]):\n    out[lw.lane_id()] = 1.5\n    out[40] = 0\n"


def test_an_error_in_a_notebook_cell_quotes_the_cell(monkeypatch):
    import linecache

    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(CELL), None, CELL.splitlines(True), "<cell-1>"))
    namespace = {"lw": lw}
    exec(compile(CELL, "<cell-1>", "exec"), namespace)
    with pytest.raises(ValueError, match=r"(?s)index 40 is out of range.*<cell-1>:4: out\[40\] = 0"):
        namespace["cell"].compile()


def test_a_file_edited_after_its_import_does_not_change_the_kernel(tmp_path):
    path = tmp_path / "edited.py"
    text = "def edited(out: lw.i32[1]):\n    out[0] = 1\n"
    path.write_text(text.replace("= 1", "= 22"))
    namespace = {"lw": lw}
    exec(compile(text, str(path), "exec"), namespace)
    out = np.zeros(1, np.int32)
    run(lw.kernel(namespace["edited"]), 1, out)
    assert out[0] == 1


def test_a_long_constant_loop_stays_a_loop_and_a_short_one_unrolls():
    @lw.kernel
    def total(x: lw.f32[...], n: lw.const):
        result = 0.0
        for i in range(n):
            result += x[i]
        x[0] = result

    assert total.compile(n=4).ptx.count("ld.global") == 4
    assert total.compile(n=4000).ptx.count("ld.global") == 1


def rounding(i, state, x):
    state[0] += 0.1
    return state[0]


def wrapping(i, state, x):
    state[1] += 1_000_000_000
    return state[1]


def wrapping_in_odd_iterations(i, state, x):
    if i % 2:
        state[1] += 1_000_000_000
    return state[1]


def counting(i, state, x):
    state[1] += 4
    return state[1] * 3 + i // 2


@pytest.mark.parametrize(
    "step",
    [
        rounding,
        wrapping,
        wrapping_in_odd_iterations,
        counting,
        lambda i, state, x: i / 3 + (i << 30),
        lambda i, state, x: x + i % 100,
    ],
)
def test_the_length_of_a_constant_loop_does_not_change_its_numbers(step):
    @lw.kernel(threads=1)
    def fill(out: lw.f64[:], x: lw.i8, n: lw.const):
        state = [0.0, 0]
        for i in range(n):
            out[i] = step(i, state, x)

    for n in (3, 300):
        out, state = np.zeros(n), [0.0, 0]
        launch = fill.launch(1, out, 100, n)
        lw.simulate(launch)
        with np.errstate(over="ignore"):
            assert out.tolist() == [step(i, state, np.int8(100)) for i in range(n)]
    assert (launch.kernel.ptx.count("st.global") == 1) == (step is counting)


def test_a_false_assertion_at_run_time_traps_on_its_line():
    @lw.kernel
    def guarded(n: lw.i32):
        assert n < 5

    lw.simulate(guarded.launch(1, 4))
    with pytest.raises(lw.LanewiseError, match="assert n < 5"):
        lw.simulate(guarded.launch(1, 5))
