"""Writes docs/instructions.md from the simulator's own table: python tools/instruction_table.py."""

import itertools
from pathlib import Path

from lanewise.sim.isa.refused import REFUSED
from lanewise.sim.isa.table import Form, forms
from lanewise.specs.architectures import ARCHITECTURES, architecture
from lanewise.specs.data import read_table

PAGE = Path(__file__).parents[1] / "docs" / "instructions.md"
CARDS = [name for name, card in ARCHITECTURES.items() if card.simulated]
SAMPLED = 400  # spellings of one form; hints and orderings multiply those of ld into the millions
INTRODUCTION = """# Instructions

Every instruction of the PTX ISA: modelled, or refused and why. `python tools/instruction_table.py` writes this page
from the code, and a test keeps it current. An instruction or a modifier that is not here is refused by name and line
[when a thread reaches it](simulating.md#what-is-refused).

In a form, braces mark what is optional and `/` separates choices; not every combination is legal PTX. The other
columns say how the form is known on each architecture, and a dash that the architecture lacks it.

| evidence | meaning |
|---|---|
| measured | Held to recordings from an sm_90 card (an H100 or an H200). |
| published | Defined by the ISA, or held to other people's measurements. |
| inferred | Carried over from another architecture or form. `simulate` returns those that a kernel uses. |
"""


def written(form: Form) -> str:
    words = [form.opcode]
    for field in form.fields:
        shown = field.words if len(field.words) <= 16 else (*field.words[:2], "...", field.words[-1])
        words.append(("{{.{}}}" if field.optional else ".{}").format("/".join(shown)))
    return "".join(words)


def evidence(form: Form, arch: str) -> set[str]:
    if isinstance(form.requires, str) and not architecture(arch).has(form.requires):
        return set()
    return {str(form.evidence_for(op)) for op in itertools.islice(form.spellings(architecture(arch)), SAMPLED)}


def page() -> str:
    lines = [INTRODUCTION]
    for heading, opcodes in read_table("opcodes").items():
        lines += [f"## {heading}", "", f"| form | {' | '.join(CARDS)} |", "|---" * (len(CARDS) + 1) + "|"]
        for opcode in opcodes.split():
            rows = {
                written(f): [", ".join(sorted(evidence(f, a))) or "-" for a in CARDS] for f in forms().get(opcode, [])
            }
            lines += [f"| `{text}` | {' | '.join(cells)} |" for text, cells in rows.items()]
            for reason, names in REFUSED.items():
                if own := [name.replace(".", " with .") for name in names if name.partition(".")[0] == opcode]:
                    lines.append(f"| {', '.join(own)}: {reason} |" + " refused |" * len(CARDS))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
