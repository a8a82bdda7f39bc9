"""Python's objects under run-time conditions: each is followed as Python would, or refused with its line."""

import array
import collections
import dataclasses
import enum
import fractions
import functools
import itertools
import random
import types

import numpy as np
import pytest

import lanewise as lw
from support.random_programs import check_random_program

FOLLOWED, REFUSED = [], []


def followed(function):
    FOLLOWED.append(function)
    return function


def refused(message):
    return lambda function: REFUSED.append(pytest.param(function, message, id=function.__name__))


@lw.kernel(threads=8)
def apply(out: lw.i32[8], function: lw.const):
    out[lw.thread_id()] = function(lw.thread_id())


def without_source(function):
    return types.FunctionType(function.__code__.replace(co_filename="<stdin>"), globals(), None, function.__defaults__)


@dataclasses.dataclass(slots=True)
class Slotted:
    stage: int = 1


class Account:
    opened = 0

    def __init__(self):
        self.__secret, self.best = 1, None

    def hide(self, value):
        if value > 3:
            self.__secret = value

    def shown(self):
        try:
            return self.__secret
        finally:
            pass

    @property
    def has_best(self):
        return self.best is not None

    @functools.cached_property
    def first_secret(self):
        return self.__secret


class Mode(enum.IntFlag):
    A, B = 1, 2


SETTINGS, COUNT, LARGE = Account(), 0, np.zeros(100_000, int)


def count_up(restart=False):
    global COUNT
    COUNT = 0 if restart else COUNT + 1


@functools.cache
def doubled(value):
    return 2 * value


def squares():
    for n in itertools.count():
        yield n * n


@followed
def slots_namespaces_and_defaults(t):
    def bump(total=[0]):  # noqa: B006
        total[0] += 1
        return total[0]

    slotted, space, queue = Slotted(), types.SimpleNamespace(n=1), collections.deque([1, 2, 3])
    for _ in range(t):
        slotted.stage, space.n = space.n, slotted.stage + bump()
        queue.rotate()
    return slotted.stage + 100 * space.n + 10000 * queue[0]


@followed
def classes_globals_and_private_names(t):
    Account.opened, account = 0, Account()
    count_up(restart=True)
    if t > 2:
        Account.opened += 2
        count_up()
    account.hide(t)
    return account.opened + 10 * COUNT + 100 * account.shown()


@followed
def lists_swapped_in_a_loop(t):
    front, back = [1], [2]
    for _ in range(t):
        front, back = back, front
        front[0] += 10
    return 100 * front[0] + back[0]


@followed
def a_chosen_list_of_which_nothing_stale_is_read(t):
    even, odd = [1, 2], [3, 4]
    chosen = odd if t & 1 else even
    first = chosen[0]
    chosen[0] += 5
    even[0] = 7
    return first + 10 * odd[1] + 100 * even[0] + 1000 * chosen[1]


@followed
def a_queue_that_is_rebuilt_in_a_loop(t):
    queue = [1, 2, 3]
    for i in range(t):
        queue = [*queue[1:], queue[0] + i]
    return queue[0] + 10 * queue[2]


@followed
def a_list_that_only_an_expression_holds(t):
    cells = [0]

    def replace():
        nonlocal cells
        if t > 3:
            cells[0], cells = 5, [9]

    return (cells, replace())[0][0]


@followed
def iterators_within_one_path(t):
    total, once = 0, iter([7, 8])
    for i in range(t):
        total += sum(a * b for a, b in zip(squares(), (i, t, 3), strict=False)) + next(iter([i]))
    if t > 3:
        total += next(once)
    return total


@followed
def a_long_loop_that_draws_numbers(t):
    generator, numbers = random.Random(1), squares()
    for _ in range(100):
        t = (3 * t + generator.getrandbits(4) + sum(itertools.islice(numbers, 1))) % 101
    return t


@followed
def a_generator_that_reads_a_later_value(t):
    cells = [1]
    later = (cells[0] + n for n in itertools.count())
    if t > 3:
        cells[0] = 10
    return next(later) + next(later)


@followed
def a_chain_of_comparisons_that_stops_early(t):
    calls = [0]

    def limit():
        calls[0] += 1
        return 6

    return int(2 < t < limit()) + 10 * calls[0] + 100 * any(t == n for n in (1, 2)) + 1000 * (t in {t // 2 + 2, 1})


@followed
def constants_of_the_library_in_a_loop(t):
    total, half = 0, fractions.Fraction(1, 2)
    for i in range(t):
        total += int(half * 4) + int(Mode.A | Mode.B) + doubled(i) + doubled(3) + SETTINGS.first_secret + int(LARGE[5])
    return total + ((t > 3) is True)


@followed
def what_a_long_loop_makes_of_its_index(t):
    for i in range(100):
        t = (3 * t + {70: 5}.get(i, 0) + len(str(i)) + isinstance(i, int)) % 101
    return t


@followed
def keys_that_each_branch_adds_in_its_own_order(t):
    table = {}
    if t > 3:
        table["a"], table["b"] = 1, 2
    else:
        table["b"], table["a"] = 3, 4
    return table["a"] + 10 * table.get("b")


@followed
def branches_within_a_loop_over_a_container(t):
    table, total = {"a": 1, "b": 2, "c": 4, "d": 8}, 0
    table.pop("a")
    for value in itertools.chain(table.values(), collections.deque([16, 32])):
        if t > 3:
            total += value
    return total


@followed
def a_pure_function_that_one_path_cached(t):
    scale, total = [3], 0
    get = functools.cache(lambda: scale[0])
    if t > 2:
        total = get()
    for _ in range(t):
        total += get()
    return total + get()


@refused("cached function was first called")
def a_cached_function_whose_input_changes(t):
    scale = [1]
    get = functools.cache(lambda: scale[0])
    if t > 2:
        get()
    scale[0] = 4
    return get()  # here


@refused("cached function was first called")
def a_cached_function_with_an_effect(t):
    calls = [0]

    @functools.cache
    def note():
        calls[0] += 1

    if t > 2:
        note()
    note()  # here
    return calls[0]


@refused("its first call cannot be in a loop")
def a_cached_function_with_an_effect_in_a_loop(t):
    calls = lw.registers(1, lw.i32)
    note = functools.cache(lambda: calls.fill(calls[0] + 1))
    for _ in range(t):
        note()  # here
    return calls[0]


@refused("in the same order")
def dicts_with_their_keys_in_two_orders(t):
    table = {"a": 1, "b": 2}
    if t > 2:
        table = {"b": 3, "a": 4}
    return table["a"]  # here


@refused("(cannot filter on a run-time value|decides what this generator yields)")
def a_filter_on_a_run_time_value(t):
    return sum(i for i in range(4) if i < t)  # here


@pytest.mark.parametrize("form", ["source", "bytecode"])
@pytest.mark.parametrize("function", FOLLOWED)
def test_state_is_followed_as_python_would(function, form):
    out = np.zeros(8, np.int32)
    lw.simulate(apply.launch(1, out, function if form == "source" else without_source(function)))
    assert out.tolist() == [function(t) for t in range(8)]


@refused("may have been changed at .*:[0-9]+, through a list that was chosen at run time")
def a_write_through_a_chosen_list(t):
    even, odd = [0], [0]
    (odd if t & 1 else even)[0] = 5
    return even[0]  # here


@refused("may have been changed")
def a_write_behind_a_chosen_dict(t):
    first = {"n": 0}
    chosen = first if t & 1 else {"n": 1}
    first.update(n=2)
    return sum(chosen.values())  # here


@refused("the size of this list may have been changed")
def growth_through_a_chosen_list(t):
    pair = [0], [0]
    (pair[0] if t & 1 else pair[1]).append(1)
    return sum(map(len, pair))  # here


@refused("the same object is decided at run time")
def the_identity_of_a_chosen_list(t):
    even, odd = [0], [0]
    return int((odd if t & 1 else even) is odd)  # here


@refused("iterator was changed at .* under a run-time condition")
def an_iterator_that_one_branch_advanced(t):
    numbers = zip(squares(), "abc", strict=False)
    if t > 3:
        next(numbers)
    return next(numbers)[0]  # here


@refused("iterator was changed")
def an_iterator_that_a_break_left(t):
    numbers = iter([1, 2, 3, 9])
    for n in numbers:
        if n > t:
            break
    return next(numbers, 0)  # here


@refused("iterator was changed")
def an_iterator_that_any_left(t):
    numbers = iter([1, 2, 3])
    any(n > t for n in numbers)
    return next(numbers, 0)  # here


@refused("this Random.*cannot change in a run-time loop")
def random_numbers_in_a_loop(t):
    generator = random.Random(1)
    for _ in range(t):
        t += generator.getrandbits(4)  # here
    return t


@refused("array was changed")
def a_buffer_of_the_library(t):
    numbers = array.array("i", [0])
    if t > 3:
        numbers[0] = 1
    return numbers[0]  # here


@refused("ndarray was changed")
def a_large_array(t):
    numbers = np.zeros(100_000, int)
    if t > 3:
        numbers[:9][5] = 1
    return int(numbers[5])  # here


@refused("a key of a dict or a set needs a compile-time value")
def a_run_time_key(t):
    return {(1, 0): 5}.get((t, 0), 0)  # here


@refused("set of run-time values")
def a_set_of_run_time_values(t):
    return len({t, 1})  # here


@refused("the order of this dict depends")
def an_order_that_a_branch_changed(t):
    table = {"a": 1, "b": 2}
    if t > 3:
        table["a"] = table.pop("a")
    return next(iter(table.values()))  # here


@refused("on one run-time path and .* on another")
def an_item_of_two_kinds(t):
    cells = [None]
    if t > 3:
        cells[0] = "set"
    return int(any(cells))  # here


@refused("not assigned on every path")
def an_attribute_of_one_path(t):
    space = types.SimpleNamespace()
    if t > 3:
        space.n = 1
    return int(hasattr(space, "n"))  # here


@refused("not assigned on every path")
def a_property_that_one_path_cached(t):
    account = Account()
    if t > 3:
        t += account.first_secret
    account.hide(5)
    return account.first_secret  # here


@refused("the later ones here have effects")
def effects_that_any_would_skip(t):
    cells = [0]
    any(cells.__setitem__(0, n) or t < n for n in range(4))  # here
    return cells[0]


@refused("can only be printed")
def the_text_of_a_number(t):
    return len(f"{t}")  # here


def _with_default(table, index):
    try:
        return table[index]
    except Exception:
        return 0


@refused("needs a compile-time value")
def an_error_that_a_helper_catches(t):
    return _with_default([4, 5], t)  # here


def _or_zero(function):
    try:
        return function()
    except KeyError:
        return 0


@refused("KeyError")
def an_error_of_one_branch_that_a_helper_catches(t):
    return _or_zero(lambda: {}["missing"] if t > 3 else 1)  # here


@refused("cannot compare a run-time value")
def a_fraction(t):
    return int(t == fractions.Fraction(2))  # here


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_what_cannot_be_followed_is_refused_with_its_line(function, message):
    with pytest.raises(lw.LanewiseError, match=f"{message}.*\n  at test_python_state.py:.*# here"):
        apply.compile(function=function)
    with pytest.raises(lw.LanewiseError, match=f"{message}.*\n  at <stdin>:"):
        apply.compile(function=without_source(function))


def test_no_run_time_value_is_left_in_an_object_that_outlives_the_kernel():
    kept = [3]

    def overwrite(t):
        kept[0] += t
        return kept[0]

    for _ in range(2):
        out = np.zeros(8, np.int32)
        lw.simulate(apply.launch(1, out, overwrite))
        assert out.tolist() == list(range(3, 11)) and kept == [3]


@pytest.mark.parametrize(
    ("dtype", "start", "stop", "step"),
    [
        (lw.i32, 0, 2**30 + 1, 2**30),
        (lw.i32, 2**31 - 6, 2**31 - 1, 4),
        (lw.i32, -(2**31) + 6, -(2**31), -4),
        (lw.i32, -(2**31), 2**31 - 1, 2**31 - 1),
        (lw.u32, 5, 2**32 - 1, 2**31 - 1),
        (lw.i64, 0, 2**63 - 1, 2**62),
    ],
)
def test_a_range_ends_where_its_index_would_wrap(dtype, start, stop, step):
    @lw.kernel(threads=1)
    def walk(out: lw.i64[2, 2], first: dtype, last: dtype, by: dtype):
        for row, each in enumerate((step, by)):
            for i in range(first, last, each):
                out[row, 0], out[row, 1] = out[row, 0] + 1, lw.i64(i)

    out, expected = np.zeros((2, 2), np.int64), range(start, stop, step)
    lw.simulate(walk.launch(1, out, start, stop, step), max_instructions=1000)
    assert out.tolist() == [[len(expected), expected[-1]]] * 2


def test_random_programs_with_state_equal_python_or_are_refused():
    def simulate(kernel, *args):
        lw.simulate(kernel.launch(*args))

    assert sum(check_random_program(seed, stateful=True, run=simulate) for seed in range(30)) >= 24
