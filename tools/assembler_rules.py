"""Holds the instruction table to ptxas, through the rules in specs/assembler.toml.

    python tools/assembler_rules.py fit [WORD]...  asks ptxas about all forms, or those with a WORD; writes the rules
    python tools/assembler_rules.py hold [SEED]    asks about a fresh sample; exits 1 where `check` and ptxas differ
    python tools/assembler_rules.py record         keeps a small such sample, with ptxas's answers, for the tests

A form with few spellings is asked about all of them. Any other is sampled until its rules predict a fresh sample.
"""

from __future__ import annotations

import itertools
import math
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lanewise.backend.compilers.ptxas import find_ptxas
from lanewise.backend.conform.spelling import register_type
from lanewise.ptx.kernel import Kernel
from lanewise.sim.address_map import AddressMap
from lanewise.sim.engine.specials import SPECIALS
from lanewise.sim.isa.decoded import decode_function
from lanewise.sim.isa.effects import TENSOR, Control
from lanewise.sim.isa.literals import OperandMismatch
from lanewise.sim.isa.matching import MissingFeature
from lanewise.sim.isa.table import Form, Illegal, Op, Role, forms
from lanewise.sim.ptxas.refusals import ABSENT, NEVER, NEWEST, Rule, is_met, refusals
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.data import read_table
from lanewise.specs.types import TYPES

ROOT = Path(__file__).parents[1]
RULES, RECORDING = ROOT / "specs" / "assembler.toml", ROOT / "tests" / "recordings" / "assembler.tsv"
CARDS = [architecture(name) for name in ("sm_90", "sm_100", "sm_120")]  # between them they have every form
# Oldest first. Whatever the first of each takes gets no rule.
TARGETS = [f"sm_{n}" for n in (20, 30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, "90a")]
BRANCHES = [f"sm_{n}{suffix}" for n in (100, 120) for suffix in ("", "f", "a")]  # these have no single order
OWN_TARGETS = ["sm_86", "sm_89", "sm_100a", "sm_120a"]  # at which the instruction table's gates are held to ptxas too
VERSIONS = ["2.3", "3.0", "3.1", "3.2", "4.0", "4.1", "4.2", "4.3", "5.0", "6.0", "6.1", "6.2", "6.3", "6.4", "6.5"]
VERSIONS += [f"{major}.{minor}" for major in (7, 8) for minor in range(9)] + ["{}.{}".format(*NEWEST)]
EXHAUSTIVE, SAMPLE, CHUNK = 20_000, 2_000, 2_000
CONSTANTS = {"size": 128, "count": 64, "alignment": 8, "scale_a": 1, "scale_b": 1}  # any other is 0
# Operands that are tried as constants as well as in registers.
TRIED_CONSTANT = {
    ("tensormap", "value"),
    ("tcgen05", "ranks"),
    ("cvt", "random"),
    ("mma", "scales_a"),
    ("mma", "scales_b"),
}
DIRECTIVES = {
    ".explicitcluster": ("", ".explicitcluster"),
    ".reqnctapercluster": ("", ".reqnctapercluster 1"),
    ".maxclusterrank": ("", ".maxclusterrank 1"),
    "large parameters": (", .param .b8 large[5000]", ""),
}
HEADING = """# What ptxas {release} demands of PTX that lanewise runs. `tools/assembler_rules.py` writes this.
# A key is a form's syntax, a special register or a directive. Each rule is a demand, and the conditions under which it
# is made: a field of the form, an operand (?) or a constant (#) is (=) or is not (!=) one of some words; `-` is none.
# A demand is a least .target (or one of several), a least .version, `before` a version or a target, or `never`.
"""


class Line(NamedTuple):
    subject: str
    choices: tuple[tuple[str, str], ...]
    text: str
    top: str = TARGETS[-1]  # the target of the first card that has it


# Writing PTX


def module(version: str, target: str, lines: Sequence[str], parameters: str = "", directives: str = "") -> str:
    head = f".version {version}\n.target {target}\n.address_size 64\n"
    entry = f".visible .entry k(.param .align 16 .b8 given[32]{parameters}) {directives} {{\n"
    return head + entry + "".join(f"{line}\n" for line in lines) + "ret; }\n"


FIRST_LINE = module("", "", []).count("\n")


def written(form: Form, op: Op, extras: dict[str, str]) -> str:
    """The instruction in a block with its own registers. `extras` says which optional operands it has."""
    declared: list[str] = []

    def registers(type_name: str, count: int | None = None) -> str:
        name = f"%{'abcdefghijklmnop'[len(declared)]}"
        declared.append(f".reg .{type_name} {name}<{count or 1}>;")
        return f"{name}0" if count is None else "{" + ",".join(f"{name}{i}" for i in range(count)) + "}"

    def operand(role: Role) -> str:
        if extras.get(f"?{role.name}") == "_":
            return "_"
        if role.mark == "#" or f"#{role.name}" in extras:
            return str(16 if op.cache and role.name == "size" else CONSTANTS.get(role.name, 0))
        if role.mark == "[":
            if (op.opcode, op.space) in (("st", "param"), ("st", "param::func"), ("ld", "param::func")):
                declared.append(".param .align 16 .b8 passed[32];")
                return "[passed]"
            if op.opcode == "ld" and str(op.space).startswith("param"):
                return "[given]"
            spaces = {access.space for access in form.effects_of(op).accesses if access.role == role.name}
            base = registers("b32" if TENSOR in spaces else "b64")
            return f"[{base}, {registers('b32', op.coordinate_count)}]" if role.name == "tensor" else f"[{base}]"
        count = role.count_in(op)
        is_vector = count and (count > 1 or op.opcode not in ("ld", "ldu", "st", "atom", "red"))
        element = role.type_in(op) if op.opcode == "mov" else register_type(role.type_in(op))
        element = TYPES["b8"] if role.type_in(op).name == "e2m1x2" else element
        text = registers(element.name, count if is_vector else None)
        return f"{text}|{registers('pred')}" if role.paired and "?second" in extras else text

    roles = {role.name: role for role in reversed((*form.results, *form.sources)) if role.mark not in ("%", "@")}
    order = dict.fromkeys(role.name for role in (*form.results, *form.sources) if role.name in roles)
    present = [r for r in map(roles.__getitem__, order) if r.is_in(op) and (r.when != "" or f"?{r.name}" in extras)]
    operands = ", ".join([operand(role) for role in present])
    return f"{{ {' '.join(declared)} {op.spelling} {operands}; }}"


def lines_of(form: Form, words: Sequence[str]) -> Iterator[Line]:
    """A spelling, if lanewise takes it, with each choice of optional operands."""
    modifiers = tuple(filter(None, words))
    try:
        ops = (form.match(modifiers, card) for card in CARDS)
        op = next((op for op in ops if op is None or not form.missing_target(op)), None)
    except Illegal:
        return
    if op is None or form.effects_of(op).control is not Control.NONE:
        return
    options = [(f"?{role.name}", "+") for role in form.sources if role.when == "" and role.mark != "@"]
    options += [("?second", "+") for role in form.results if role.paired]
    options += [("?state", "_") for role in form.results if role.name == "state"]
    options += [(f"#{r.name}", "+") for r in form.sources if (form.opcode, r.name) in TRIED_CONSTANT and r.is_in(op)]
    # Two forms of cp.async differ only in that one has a predicate.
    fixed = form.written(modifiers) | {f"?{r.name}": "+" for r in form.sources if r.type == "pred" and r.when is None}
    for count in range(len(options) + 1):
        for extras in map(dict, itertools.combinations(options, count)):
            yield Line(form.syntax, tuple((fixed | extras).items()), written(form, op, extras), op.arch.target)


def every_form() -> list[Form]:
    return [form for family in forms().values() for form in family]


def is_small(form: Form) -> bool:
    return math.prod(len(field.words) + field.optional for field in form.fields) <= EXHAUSTIVE


def every_line(form: Form) -> Iterator[Line]:
    for words in itertools.product(*(("",) * field.optional + field.words for field in form.fields)):
        yield from lines_of(form, words)


def sampled(form: Form, count: int, draw: random.Random) -> list[Line]:
    """Some have most of the optional modifiers, and some few, as nearly all that have many are refused."""
    found: dict[Line, None] = {}
    for _ in range(200 * count):
        rarity = draw.uniform(0.2, 0.8)
        words = ["" if f.optional and draw.random() < rarity else draw.choice(f.words) for f in form.fields]
        found |= dict.fromkeys(lines_of(form, words))
        if len(found) >= count:
            break
    return draw.sample(list(found), min(count, len(found)))


def sparse(form: Form, draw: random.Random) -> Iterator[Line]:
    """Every way to write up to three optional modifiers. Chance misses one that ptxas takes only with two others."""
    optional = [field for field in form.fields if field.optional]
    for some in (some for count in range(4) for some in itertools.combinations(optional, count)):
        for words in itertools.product(*(field.words for field in some)):
            given = dict(zip(some, words, strict=True))
            yield from lines_of(form, [given.get(f, "") if f.optional else draw.choice(f.words) for f in form.fields])


def neighbours(form: Form, taken: list[Line], draw: random.Random) -> list[Line]:
    """For each word, what differs in one field from a line that ptxas takes with it. A rule's edges are there."""
    examples = {pair: line for line in draw.sample(taken, len(taken)) for pair in line.choices}
    found = []
    for line in examples.values():
        words = [dict(line.choices).get(f.name, "") if f.optional or f.is_choice else f.name for f in form.fields]
        for place, field in enumerate(form.fields):
            for word in ("",) * field.optional + field.words:
                found += lines_of(form, [*words[:place], word, *words[place + 1 :]])
    return found


def special_lines() -> list[Line]:
    found = {}
    for name in SPECIALS:
        wide = name.endswith(("64", "globaltimer", "gridid", "graph_exec"))
        type_name = "pred" if name == "%is_explicit_cluster" else "b64" if wide else "b32"
        subject = name.partition(".")[0]
        found.setdefault(subject, Line(subject, (), f"{{ .reg .{type_name} %a; mov.{type_name} %a, {name}; }}"))
    return list(found.values())


# Asking ptxas


def card_of(target: str) -> Architecture:
    return architecture(target) if target in BRANCHES else CARDS[0]


def run_ptxas(text: str) -> str:
    card = card_of(re.findall(r"\.target (\w+)", text)[0]).target
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(text, encoding="ascii")
        command = [find_ptxas(card).program, f"-arch={card}", "-O0", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return (done.stderr or "it failed") if done.returncode else ""


def complaints(lines: Sequence[str], version: str, target: str, whole: bool = False) -> list[str]:
    """ptxas's first for each line, or "". Unless `whole`, an error of our own spares it the code generation."""
    found, start = [""] * len(lines), 0
    while start < len(lines):
        part = lines[start : start + CHUNK]
        output, end = run_ptxas(module(version, target, [*part, "add.u32 0, 0, 0;"])), len(part)
        for number, level, message in re.findall(r"line (\d+); (error|fatal) *: (.*)", output):
            if 0 <= (index := int(number) - FIRST_LINE) < len(part):
                found[start + index] = found[start + index] or message
                end = index + 1 if level == "fatal" else end
        start += end

    def late(indices: list[int]) -> None:
        if indices and (output := run_ptxas(module(version, target, [lines[i] for i in indices]))):
            if len(indices) == 1:
                found[indices[0]] = output.splitlines()[0]
            else:
                late(indices[: len(indices) // 2]), late(indices[len(indices) // 2 :])

    taken = [index for index, complaint in enumerate(found) if not complaint] if whole else []
    for first in range(0, len(taken), 200):
        late(taken[first : first + 200])
    return found


def least(lines: Sequence[str], levels: list[str], ask: Callable[[Sequence[str], str], list[str]]) -> list[int]:
    """For each line, which the last level takes, the index of the first that does."""
    low, high = np.zeros(len(lines), int), np.full(len(lines), len(levels) - 1)
    while (low < high).any():
        middle = np.where(low < high, (low + high) // 2, -1)
        for level in set(middle.tolist()) - {-1}:
            asked = np.flatnonzero(middle == level)
            refused = np.array(list(map(bool, ask([lines[i] for i in asked], levels[level]))))
            low[asked[refused]], high[asked[~refused]] = level + 1, level
    return high.tolist()


class Answer(NamedTuple):
    complaint: str = ""
    target: str = TARGETS[0]
    version: int = 0

    @property
    def refusal(self) -> str:
        if found := re.search(r"on .target (sm_\d+) and higher from PTX ISA version (\d+\.\d+)", self.complaint):
            return f"before {found[2]} {found[1]}"
        return NEVER if self.complaint else ""


@cache
def takers(demand: str) -> frozenset[str]:
    return frozenset(target for target in TARGETS + BRANCHES if is_met(demand, NEWEST, target))


def answers(lines: list[Line]) -> dict[Line, Answer]:
    found: dict[Line, Answer] = {}
    for top in dict.fromkeys(line.top for line in lines):
        found |= answers_under(top, [line for line in lines if line.top == top])
    return {line: found[line] for line in lines}


def answers_under(top: str, lines: list[Line]) -> dict[Line, Answer]:
    found = dict(zip(lines, map(Answer, complaints([x.text for x in lines], VERSIONS[-1], top)), strict=True))
    taken = [line for line in lines if not found[line].complaint]
    texts = [line.text for line in taken]
    demands: list[list[str]] = [[] for _ in taken]
    if top in TARGETS:
        levels = least(texts, TARGETS, lambda some, target: complaints(some, VERSIONS[-1], target))
        demands = [[TARGETS[level]] for level in levels]
    for target in BRANCHES:
        unknown = [i for i, own in enumerate(demands) if not any(target in takers(demand) for demand in own)]
        for i, complaint in zip(unknown, complaints([texts[i] for i in unknown], VERSIONS[-1], target), strict=True):
            demands[i] += [] if complaint else [target]
    versions = least(texts, VERSIONS, lambda some, version: complaints(some, version, top))
    return found | {
        line: Answer("", " or ".join(own), version) for line, own, version in zip(taken, demands, versions, strict=True)
    }


# Finding rules


def cover(lines: list[Line], wanted: np.ndarray, barred: np.ndarray) -> list[str]:
    """Conditions, few and short, that between them take in the wanted lines and none of the barred ones."""
    choices = [dict(line.choices) for line in lines]
    names = list(dict.fromkeys(name for own in choices for name in own))
    columns = {name: np.unique([own.get(name, ABSENT) for own in choices], return_inverse=True) for name in names}

    def inside(cube: dict[str, set[int]]) -> np.ndarray:
        mask = np.ones(len(lines), bool)
        for name, values in cube.items():
            mask &= np.isin(np.arange(len(columns[name][0])), list(values))[columns[name][1]]
        return mask

    def widened(cube: dict[str, set[int]]) -> dict[str, set[int]]:
        for name in cube:
            for value in range(len(columns[name][0])):
                if (more := inside(cube | {name: {value}})).any() and not (more & barred).any():
                    cube[name].add(value)
        return {name: values for name, values in cube.items() if len(values) < len(columns[name][0])}

    cubes, left = [], wanted.copy()
    while left.any():
        index = min(np.flatnonzero(left), key=lambda i: len(choices[i]))
        same = {name: columns[name][1] == columns[name][1][index] for name in names}
        for size in range(len(names) + 1):
            subsets = itertools.combinations(names, size)
            safe = [s for s in subsets if not np.logical_and.reduce([barred, *(same[name] for name in s)]).any()]
            if safe:
                break
        else:
            raise SystemExit(f"ptxas treats alike lines differently, such as {lines[index].text}")
        options = [widened({name: {int(columns[name][1][index])} for name in subset}) for subset in safe]
        cubes.append(max(options, key=lambda cube: (inside(cube) & left).sum()))
        left &= ~inside(cubes[-1])
    for cube in reversed(cubes):
        if not (wanted & ~np.logical_or.reduce([barred, *(inside(c) for c in cubes if c is not cube)])).any():
            cubes.remove(cube)

    def condition(name: str, values: set[int]) -> str:
        words = columns[name][0].tolist()
        among = 2 * len(values) <= len(words)
        return f"{name}{'=' if among else '!='}" + "|".join(w for i, w in enumerate(words) if (i in values) == among)

    return [" ".join(condition(*pair) for pair in cube.items()) for cube in cubes]


def fitted(known: dict[Line, Answer]) -> list[str]:
    lines, found = list(known), []
    refusal = np.array([answer.refusal for answer in known.values()])
    for demand in sorted(set(refusal.tolist()) - {""}):
        found += [(demand, rule) for rule in cover(lines, refusal == demand, refusal == "")]
    targets, versions = np.array([a.target for a in known.values()]), np.array([a.version for a in known.values()])
    for demand in sorted(set(targets.tolist()) - {TARGETS[0]}, key=lambda demand: (-len(takers(demand)), demand)):
        is_freer = np.array([not takers(own) <= takers(demand) for own in targets.tolist()])
        found += [(demand, rule) for rule in cover(lines, targets == demand, is_freer & (refusal == ""))]
    for level in sorted(set(versions.tolist()) - {0}):
        barred = (versions < level) & (refusal == "")
        found += [(VERSIONS[level], rule) for rule in cover(lines, versions == level, barred)]
    return [f"{demand}: {conditions}" if conditions else demand for demand, conditions in found]


def predicts(rules: list[Rule], line: Line, answer: Answer) -> bool:
    demands = {rule.demand for rule in rules if rule.applies(dict(line.choices))}
    if answer.refusal or NEVER in demands:
        return answer.refusal in demands
    allowed = takers(TARGETS[0]).intersection(*(takers(demand) for demand in demands if demand.startswith("sm_")))
    version = max([0, *(i for i, level in enumerate(VERSIONS) if level in demands)])
    return (takers(answer.target), answer.version) == (allowed, version)


def of_directives() -> Iterator[tuple[str, list[str]]]:
    def first(levels: list[str], text: Callable[[str], str]) -> list[str]:
        index = next(i for i, level in enumerate(levels) if not run_ptxas(text(level)))
        return [levels[index]] if index else []

    for target in TARGETS + BRANCHES:
        yield f".target {target}", first(VERSIONS, lambda version, t=target: module(version, t, []))
    for name, extra in DIRECTIVES.items():
        target = first(TARGETS, lambda target, e=extra: module(VERSIONS[-1], target, [], *e))
        yield name, target + first(VERSIONS, lambda version, t=target[0], e=extra: module(version, t, [], *e))


def fit(names: Sequence[str]) -> None:
    chosen = [form for form in every_form() if not names or {form.opcode, *form.words} & set(names)]
    lines = [line for form in chosen if is_small(form) for line in every_line(form)] + special_lines()
    known: dict[str, dict[Line, Answer]] = defaultdict(dict)
    for line, answer in answers(list(dict.fromkeys(lines))).items():
        known[line.subject][line] = answer
    others = {form.syntax for form in every_form() if form not in chosen}
    table = {subject: own for subject, own in read_table("assembler").items() if subject in others}
    table |= {subject: fitted(own) for subject, own in known.items()}
    draw = random.Random(0)
    for form in (form for form in chosen if not is_small(form)):
        own, clear = known[form.syntax], 0
        own |= answers(list(sparse(form, draw)))
        table[form.syntax] = fitted(own)
        while clear < 3:
            near = neighbours(form, [line for line, answer in own.items() if not answer.complaint], draw)
            fresh = answers([line for line in dict.fromkeys(sampled(form, SAMPLE, draw) + near) if line not in own])
            rules = list(map(Rule.parse, table[form.syntax]))
            wrong = sum(not predicts(rules, *pair) for pair in fresh.items())
            print(f"{form.opcode}: the rules mistake {wrong} of {len(fresh)} fresh spellings", flush=True)
            own |= fresh
            clear = 0 if wrong else clear + 1
            table[form.syntax] = fitted(own)
    for subject, own in known.items():  # to be read, as a slip in our own operands would be refused too
        for rule in (text for text in table[subject] if text.startswith(NEVER)):
            applies = Rule.parse(rule).applies
            line = min((x for x in own if applies(dict(x.choices))), key=lambda x: len(x.choices))
            print(f"{subject}  {rule}\n    {own[line].complaint}")
    text = HEADING.format(release="{}.{}".format(*find_ptxas("sm_90a").release))
    for subject, rules_of in sorted([*table.items(), *of_directives()]):
        row = f'"{subject}" = [' + ", ".join(f'"{rule}"' for rule in rules_of) + "]\n"
        rows = f'"{subject}" = [\n' + "".join(f'  "{rule}",\n' for rule in rules_of) + "]\n"
        text += "" if not rules_of else row if len(row) <= 120 else rows
    RULES.write_text(text, encoding="utf-8")
    refused = sum(bool(answer.complaint) for own in known.values() for answer in own.values())
    print(f"ptxas refuses {refused:,} of {sum(map(len, known.values())):,} spellings under every target")


# Holding `check` to ptxas


def is_refused(version: str, target: str, line: str) -> bool:
    kernel = Kernel.from_text(module(version, target, [line]))
    card = card_of(target)
    return any(refusals(kernel, card, AddressMap(kernel.module, kernel.function, card)))


def is_gated_wrongly(version: str, target: str, line: str, refused: bool) -> bool:
    """Whether the card lacks what ptxas takes for its own target, or has what only another card's target takes."""
    needs_more_by_operand = "mbarrier.arrive" in line or "%a, %" in line  # gates see only a spelling
    if version != VERSIONS[-1] or target not in OWN_TARGETS or needs_more_by_operand:
        return False
    try:
        decode_function(Kernel.from_text(module(version, target, [line])).function, architecture(target))
    except (MissingFeature, OperandMismatch):
        return not refused
    return refused and not all(is_refused(version, card.target, line) for card in CARDS)


def is_wrong(version: str, target: str, line: str, refused: bool) -> bool:
    return is_refused(version, target, line) != refused or is_gated_wrongly(version, target, line, refused)


def trials(each: int, seed: int) -> list[tuple[str, str, str, bool]]:
    """Some lines of each form, each under a version and a target that go together, and whether ptxas refuses them."""
    draw = random.Random(seed)
    headers = [(v, t) for t in TARGETS[5:] for v in VERSIONS[9:] if not is_refused(v, t, "")]
    headers = draw.sample(headers, 30) + [(v, t) for v in ("7.8", "8.0", "8.3", "8.7") for t in ("sm_80", "sm_90")]
    headers += [("8.0", "sm_90a"), ("8.7", "sm_90a")] * 5
    later = [(v, t) for t in BRANCHES for v in VERSIONS[-4:] if not is_refused(v, t, "")]
    asked = defaultdict(list)
    lines = [line for form in every_form() for line in sampled(form, each * (1 if is_small(form) else 20), draw)]
    # ptxas crashes, for any target, on some loads of a parameter that no call has written.
    lines = [line for line in lines if not re.search(r" ld\..*passed", line.text)]
    for line in lines + draw.sample(special_lines(), min(10 * each, len(special_lines()))):
        asked[draw.choice(headers if line.top in TARGETS else later)].append(line.text)
    for line in lines:
        asked[VERSIONS[-1], draw.choice(OWN_TARGETS)].append(line.text)
    return [
        (*header, text, bool(complaint))
        for header, texts in sorted(asked.items())
        for text, complaint in zip(texts, complaints(texts, *header, whole=True), strict=True)
    ]


def hold(seed: int) -> int:
    found = trials(20, seed)
    wrong = [trial for trial in found if is_wrong(*trial)]
    for version, target, text, refused in wrong:
        print(f"ptxas {'refuses' if refused else 'takes'} under {version} and {target}: {text}")
    print(f"ptxas refuses {sum(t[3] for t in found):,} of {len(found):,} lines; lanewise differs on {len(wrong)}")
    return int(bool(wrong))


def record() -> None:
    rows = (f"{v}\t{t}\t{'refused' if refused else 'taken'}\t{text}\n" for v, t, text, refused in trials(3, 1))
    RECORDING.write_text("".join(rows), encoding="utf-8")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fit", *names]:
            fit(names)
        case ["hold", *seed] if len(seed) < 2 and all(map(str.isdigit, seed)):
            sys.exit(hold(int(seed[0]) if seed else 2))
        case ["record"]:
            record()
        case _:
            sys.exit(__doc__)
