"""What ptxas refuses although the simulator runs it: for the module's .target or .version, for the card, or always."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from lanewise.ptx import flow, ir
from lanewise.ptx.kernel import Kernel
from lanewise.sim.address_map import AddressMap, pack
from lanewise.sim.isa.decoded import Decoded, decode
from lanewise.sim.isa.literals import OperandMismatch
from lanewise.sim.isa.matching import MissingFeature
from lanewise.specs.architectures import ARCHITECTURES, DEFAULT_SHARED_BYTES, Architecture, runs_on, target_number
from lanewise.specs.data import read_table
from lanewise.specs.errors import UnsupportedError

ABSENT, NEVER = "-", "never"
NEWEST = (9, 0)  # of the ptxas that the rules are from; a later version may allow what it never does
MAX_SMALL_PARAMETER_BYTES = 4352

Version = tuple[int, int]
Choices = Mapping[str, str]


@dataclass(frozen=True)
class Refusal:
    cause: str
    fix: str = ""
    instruction: ir.Instruction | None = None


@dataclass(frozen=True)
class Rule:
    """A line of specs/assembler.toml."""

    demand: str
    conditions: tuple[tuple[str, bool, frozenset[str]], ...]  # a name, whether it is among the words, and the words

    @staticmethod
    def parse(text: str) -> Rule:
        demand, _, rest = text.partition(": ")
        parts = (condition.partition("=") for condition in rest.split())
        return Rule(demand, tuple((n.rstrip("!"), n[-1] != "!", frozenset(w.split("|"))) for n, _, w in parts))

    def applies(self, choices: Choices) -> bool:
        return all((choices.get(name, ABSENT) in words) == among for name, among, words in self.conditions)

    def culprits(self, choices: Choices) -> str:
        """What the instruction has and lacks that makes the rule apply."""
        found = []
        for name, _, _ in self.conditions:
            word = choices.get(name, ABSENT)
            if name.startswith("?"):
                found.append({ABSENT: "no", "_": "_ as its"}.get(word, "a") + f" {name[1:]} operand")
            elif name.startswith("#"):
                found.append(f"a {'register' if word == ABSENT else 'constant'} as its {name[1:]}")
            else:
                found.append(f"no .{name}" if word == ABSENT else f".{word}")
        return " and ".join(found)


@cache
def rules() -> dict[str, list[Rule]]:
    return {subject: list(map(Rule.parse, lines)) for subject, lines in read_table("assembler").items()}


def choices_of(found: Decoded) -> Choices:
    """The word in each field of the form, which operands are there, and which are constants."""
    choices = found.form.written(found.instruction.modifiers)
    choices |= {f"?{r.name}": "+" for r in found.form.sources if found.operands[r.name] is not None}
    choices |= {f"#{name}": "+" for name, operand in found.operands.items() if isinstance(operand, ir.Immediate)}
    for role in found.form.results:
        if isinstance(operand := found.operands[role.name], ir.Sink):
            choices[f"?{role.name}"] = "_"
        elif isinstance(operand, ir.Pair):
            choices["?second"] = "+"
    return choices


def version_of(text: str) -> Version:
    major, minor = text.split(".")
    return int(major), int(minor)


def is_met(demand: str, version: Version, target: str) -> bool:
    if demand.startswith("before"):
        _, last_version, last_target = demand.split()
        return version < version_of(last_version) or not runs_on(last_target, target)
    if demand.startswith("sm_"):
        return any(_includes(target, one) for one in demand.split(" or "))
    return version > NEWEST if demand == NEVER else version >= version_of(demand)


def _includes(target: str, other: str) -> bool:
    """Whether `target` has all that `other` has. One without a suffix has only what later cards have too."""
    return runs_on(other, target) and (other[-1] not in "af" or target[-1] in ("a", other[-1]))


def _least_for(demand: str, arch: Architecture) -> str:
    """Of the targets that would do, the one to offer."""
    choices = demand.split(" or ")
    return next((one for one in choices if arch.has(one)), choices[0])


def unmet(subject: str, choices: Choices, module: ir.Module) -> list[Rule]:
    own = rules().get(subject, ())
    return [rule for rule in own if not is_met(rule.demand, module.version, module.target) and rule.applies(choices)]


def refusals(kernel: Kernel, arch: Architecture, addresses: AddressMap) -> Iterator[Refusal]:
    module = kernel.module
    if not arch.has(module.target):
        yield Refusal(
            f"the module is for .target {module.target}, which {arch.a_card} cannot run",
            f"compile it for {arch}, or name another card with `arch`",
        )
    static = addresses.static_end - arch.shared_start
    if static > DEFAULT_SHARED_BYTES and not module.target.endswith("a"):
        yield Refusal(
            f"ptxas refuses {static:,} bytes of static shared memory: .target {module.target} allows "
            f"{DEFAULT_SHARED_BYTES:,}",
            "declare it .extern, and give its size at the launch",
        )
    yield from _of_module(_Same(module), arch)
    yield from _mixed_groups(addresses.functions)


def _mixed_groups(functions: list[ir.Function]) -> Iterator[Refusal]:
    """ptxas counts a kernel's callees, and not its tensor copies."""
    firsts: dict[str, ir.Instruction] = {}
    for instruction in (i for function in functions for i in function.instructions if i.opcode == "tcgen05"):
        for word in instruction.modifiers:
            if word.startswith("cta_group::"):
                firsts.setdefault(word, instruction)
    if len(firsts) > 1:
        (group, first), (other, second), *_ = firsts.items()
        cause = f"ptxas refuses .{other} in a kernel that has .{group}, at PTX line {first.line}"
        yield Refusal(cause, "give every tcgen05 instruction the same .cta_group", second)


@dataclass(frozen=True, eq=False)
class _Same:
    """A cache's key for one module, which all its kernels share. Its own hash would read every instruction."""

    module: ir.Module

    def __hash__(self) -> int:
        return id(self.module)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.module is self.module


@lru_cache(maxsize=32)
def _of_module(key: _Same, arch: Architecture) -> list[Refusal]:
    """One instruction in any function stops the whole module. One .target and one .version mend all that need them."""
    module, found = key.module, []
    needs: dict[str, list[tuple[str, str, ir.Instruction | None]]] = {"target": [], "version": []}
    for name, subject, choices, instruction in _features(module, arch):
        broken = unmet(subject, choices, module)
        if rule := next((rule for rule in broken if rule.demand == NEVER), None):
            with_what = f" with {rule.culprits(choices)}" * bool(rule.conditions)
            what = instruction.opcode if instruction and with_what else name
            found.append(Refusal(f"ptxas refuses {name}: it takes no {what}{with_what}", "", instruction))
        elif rule := next((rule for rule in broken if rule.demand.startswith("before")), None):
            _, version, target = rule.demand.split()
            message = f"ptxas refuses {name} from .version {version} on, for .target {target} and later"
            found.append(Refusal(message, "use its .sync form", instruction))
        else:
            for rule in broken:
                if rule.demand.startswith("sm_"):
                    needs["target"].append((_least_for(rule.demand, arch), name, instruction))
                else:
                    needs["version"].append((rule.demand, name, instruction))
    for directive, own, rank in (
        ("target", module.target, lambda demand: ("fa".find(demand[-1]), target_number(demand))),
        ("version", "{}.{}".format(*module.version), version_of),
    ):
        if needs[directive]:
            demand, name, instruction = max(needs[directive], key=lambda need: rank(need[0]))
            cause = f"ptxas refuses {name} under .{directive} {own}"
            found.append(Refusal(cause, f"the module needs .{directive} {demand}", instruction))
    return found


def _features(module: ir.Module, arch: Architecture) -> Iterator[tuple[str, str, Choices, ir.Instruction | None]]:
    """Each thing that rules can be about, once: its name in a message, its subject, its choices and where it is."""
    yield f".target {module.target}", f".target {module.target}", {}, None
    seen: set[object] = set()
    for function in module.functions:
        parameters = [parameter for parameter in function.parameters if isinstance(parameter, ir.Variable)]
        if function.is_entry and pack(parameters)[1] > MAX_SMALL_PARAMETER_BYTES:
            yield f"over {MAX_SMALL_PARAMETER_BYTES:,} bytes of parameters", "large parameters", {}, None
        for directive, _ in function.directives:
            yield f".{directive}", f".{directive}", {}, None
        for instruction in function.instructions:
            for operand in instruction.operands:
                for leaf in flow.leaves(operand):
                    if isinstance(leaf, ir.Special) and leaf not in seen:
                        seen.add(leaf)
                        yield leaf.name, leaf.name.partition(".")[0], {}, instruction
            shape = instruction.opcode, instruction.modifiers, *map(_kind, instruction.operands)
            if shape not in seen:
                seen.add(shape)
                if found := _decoded(instruction, arch):
                    yield instruction.spelling, found.form.syntax, choices_of(found), instruction


def _kind(operand: ir.Operand) -> object:
    return operand.type if isinstance(operand, ir.Register) else type(operand)


def _decoded(instruction: ir.Instruction, arch: Architecture) -> Decoded | None:
    """What is not modelled is not judged. Another kernel of the module may use what only a later card has."""
    for card in (arch, *(known for known in ARCHITECTURES.values() if known.simulated)):
        try:
            return decode(instruction, card)
        except (MissingFeature, OperandMismatch):
            continue
        except UnsupportedError:
            break
    return None
