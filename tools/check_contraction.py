"""Compares the predicted contractions with what ptxas does. It needs ptxas and nvdisasm, and no GPU.

    python tools/check_contraction.py FILE ...      # .ptx or launch files
    python tools/check_contraction.py --random 500  # small random kernels

Each instruction is given a source line of its own. The kernel is assembled with --fmad=true, and the prediction
with --fmad=false; the same additions must have become fused instructions, and the same products must remain.
Set NVDISASM if nvdisasm is not on the PATH. Exits 1 on any difference.
"""

from __future__ import annotations

import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lanewise.ptx.ir import Instruction, Location, Module
from lanewise.ptx.text.parser import parse
from lanewise.ptx.text.printer import print_instruction, print_module
from lanewise.sim.ptxas.rewrite import as_assembled
from lanewise.specs.architectures import architecture

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
FLOATS = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
# HFMA2 also serves to add (a factor of 1), and to multiply or move (an addend of -RZ, a factor of -RZ).
FUSED = re.compile(r"\b[FD]FMA|HFMA2(?!.*(, 1, 1,|-RZ))")
PRODUCT = re.compile(r"\b[FDH]MUL|HFMA2.*-RZ\S* *;")
PATTERNS = {"add": FUSED, "sub": FUSED, "mul": PRODUCT}


def numbered(module: Module) -> Module:
    lines = itertools.count(1)

    def number(instruction: Instruction) -> Instruction:
        return replace(instruction, location=Location("kernel", next(lines)))

    functions = [
        replace(f, body=f.body and tuple(number(s) if isinstance(s, Instruction) else s for s in f.body))
        for f in module.functions
    ]
    return replace(module, functions=tuple(functions))


def machine_code(module: Module, fmad: bool) -> dict[int, str]:
    """The SASS of each line."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "k.ptx"), Path(folder, "k.cubin")
        source.write_text(print_module(module))
        subprocess.run(
            ["ptxas", "-arch=sm_90a", "-lineinfo", f"--fmad={str(fmad).lower()}", source, "-o", binary], check=True
        )
        command = [os.environ.get("NVDISASM", "nvdisasm"), "-c", "-g", str(binary)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code: dict[int, str] = {}
    for line, text in re.findall(r'File "[^"]*", line (\d+)(.*?)(?=//## |\Z)', listing, re.DOTALL):
        code[int(line)] = code.get(int(line), "") + text
    return code


def differences(text: str) -> Iterator[tuple[str, int, list[str]]]:
    """For each function: its name, the number of fusions predicted, and the instructions at which ptxas differs."""
    module = numbered(parse(text))
    predictions = [as_assembled(function, True, architecture("sm_90")) for function in module.functions]
    actual = machine_code(module, fmad=True)
    predicted = machine_code(replace(module, functions=tuple(function for function, _ in predictions)), fmad=False)
    for function, (_, pairs) in zip(module.functions, predictions, strict=True):
        found = []
        for s in function.body or ():
            if isinstance(s, Instruction) and s.location and s.opcode in PATTERNS and s.modifiers[-1] in FLOATS:
                pattern = PATTERNS[s.opcode]
                is_there, is_expected = (
                    bool(pattern.search(code.get(s.location.line, ""))) for code in (actual, predicted)
                )
                if is_there != is_expected:
                    verb = "fuses" if is_there == (pattern is FUSED) else "does not fuse"
                    found.append(f"ptxas {verb} line {s.line}: {print_instruction(s)}")
        yield function.name, len(pairs), found


def random_kernel(seed: int) -> str:
    """Products, sums and signs that share operands, with a guarded store now and then."""
    choose = random.Random(seed)
    kind = choose.choice(["f32", "f32", "f64"])
    code, values, products, unread = [], [], [], set()
    roots, summed = {}, set()

    def define(spelling: str, *sources: str) -> str:
        code.append(f"{spelling}.{kind} v{len(code)}, {', '.join(sources)};")
        unread.difference_update(sources)
        return f"v{len(code) - 1}"

    def load() -> str:
        return define("ld.volatile.global", "[p]")

    for _ in range(choose.randint(4, 24)):
        roll = choose.random()
        if roll < 0.3 or len(products) < 2:
            products.append(define("mul", load(), choose.choice([load(), "s", "3.5", *values[-1:]])))
            unread.add(products[-1])
        elif roll < 0.88:
            sources = choose.sample([*products[-4:], *values[-1:], load()], 2)
            pair = frozenset(roots.get(source, source) for source in sources)
            if len(pair) == 2 and pair not in summed:  # ptxas would merge two equal sums, and one line would vanish
                summed.add(pair)
                values.append(define(choose.choice(["add", "sub"]), *sources))
                unread.add(values[-1])
        elif roll < 0.94:
            source = choose.choice(products)
            products.append(define(choose.choice(["neg", "mov"]), source))
            roots[products[-1]] = roots.get(source, source)
        else:
            code.append(
                f"{choose.choice(['@q ', ''])}st.volatile.global.{kind} [p], {choose.choice([*products, load()])};"
            )
    code += [f"st.volatile.global.{kind} [p], {name};" for name in sorted(unread)]
    return (
        f""".entry random{seed}(.param .u64 data, .param .{kind} scale) {{
.reg .pred q; .reg .b64 p; .reg .b32 t; .reg .{kind} s, v<{len(code)}>;
ld.param.u64 p, [data]; ld.param.{kind} s, [scale]; mov.u32 t, %tid.x; setp.lt.u32 q, t, 9; mad.wide.u32 p, t, 8, p;
"""
        + "\n".join(code)
        + "\n}\n"
    )


def read(path: str) -> str:
    return zipfile.Path(path, "kernel.ptx").read_text() if zipfile.is_zipfile(path) else Path(path).read_text()


def main(arguments: list[str]) -> int:
    if not arguments:
        raise SystemExit(__doc__)
    if arguments[0] == "--random":
        kernels = {"random": HEADER + "".join(map(random_kernel, range(int(arguments[1]))))}
    else:
        kernels = {path: read(path) for path in arguments}
    total = fusions = wrong = 0
    for source, text in kernels.items():
        for name, count, found in differences(text):
            total, fusions, wrong = total + 1, fusions + count, wrong + bool(found)
            if found:
                print(f"{source}, {name[:40]}: {len(found)} differ", *found[:4], sep="\n    ")
    print(f"{total - wrong} of {total} functions agree; {fusions} fusions were predicted")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
