"""Fuzz targets for everything that reads a user's text or file: only a LanewiseError may come out.

Each target has seeds, a mutator that knows its format, and a check. bench/fuzz_inputs.py runs them at length.
"""

import contextlib
import io
import json
import re
import zipfile
from pathlib import Path

import lanewise as lw
from lanewise.ptx.launches.memory_image import allocations, pack_parameters
from lanewise.ptx.launches.reader import from_bytes
from lanewise.ptx.launches.writer import to_bytes
from lanewise.ptx.text.parser import parse
from lanewise.ptx.text.printer import print_module
from support.launch_files import every_form, members_of, zipped
from support.printed_layouts import DSL_TILED_MMA, TILED_COPY, TTGIR
from support.ptx_text import HEADER

_PIECE = re.compile(r"\s+|[\w$%]+|\.\w+|.", re.S)
_EVERYTHING = (Path(__file__).parents[1] / "ptx/text/everything.ptx").read_text()
_ODD = ["0", "-1", "9" * 30, "9" * 5000, "1e999", "0x", "²", "٣", "é", "\0", '"', "\\", "/*", "//", "(" * 99, "{" * 99]
_LAYOUTS = ["(8,4,2):(4L,1L,1)", "(8,32):(32,1) + R(4):(1W) + 8 + 2L", str(lw.Layout.swizzled((8, 64), 3, 2))]
_LAYOUTS += [
    f"{TTGIR}\ntensor<32x16xf16, #ttg.dot_op<{{opIdx = 0, parent = #mma, kWidth = 2}}>>",
    f"{TTGIR}\n!ttg.memdesc<2x8x64xf16, #shared, #smem, mutable>",
    "tensor<8x64xf16, #ttg.nvmma_shared<{swizzlingByteWidth = 128, transposed = false, elementBitWidth = 16}>>",
    "#ttg.padded_shared<[2:+2] {offset = [[2], [3]], block = []}>",
    "- offset=1 -> (0, 1) offset=2 -> (1, 1) where out dims are: [dim0 (size 2), dim1 (size 2)]",
    f"transpose of B of {DSL_TILED_MMA}",
    TILED_COPY,
    "Sw<3,4,3>_smem_ptr[16b](0x400) o (_8,_64):(_64,_1)",
    "T.ComposeLayout(3, 3, 3, T.TileLayout(T.S[(8, 64):(64, 1)] + T.R[2:1 @ Axis.m] + 3))",
    "tma(f16, box=(8,64), swizzle=128)",
    "(4):(1) + R(2):(1L) o Xor<1,3,2>",
]
_JSON = [None, True, -1, 0, 1, 3, 256, 2**31, 2**70, 1.5, 1e300, "", "plain", "low", "int8", "bfloat16", [], [0], {}]


def _mutate_text(data, random, words):
    pieces = _PIECE.findall(data.decode(errors="replace")) or [""]
    for _ in range(random.randint(1, 3)):
        at, other = random.randrange(len(pieces) + 1), random.randrange(len(pieces) + 1)
        new = random.choice(([], [random.choice(words)], [random.choice(_ODD)], pieces[other : other + 9]))
        pieces[at : at + random.choice((0, 1, 1, 4))] = new
    return "".join(pieces).encode()


class Ptx:
    words = sorted({*_PIECE.findall(_EVERYTHING + " ? : / % ^ .v8 .texref .common"), "<<", ">>", "==", "&&"})

    def seeds(self):
        """Small modules, each with a few lines of the sample, so that many inputs run in a second."""
        top, _, rest = _EVERYTHING.partition(".address_size 64\n")[2].partition(".visible .entry k")
        lines, body = top.splitlines(), rest.partition(".loc 1 10 3")[2].splitlines()
        start = ".entry k(.param .u64 out) {.reg .pred %p<3>;.reg .b32 %r<9>;.reg .b64 %rd<4>;.reg .v4 .f32 v;"
        yield from ((HEADER + "\n".join(lines[i : i + 4])).encode() for i in range(len(lines)))
        yield from ((HEADER + start + "\n".join(body[i : i + 3]) + "\n}").encode() for i in range(len(body)))
        yield _EVERYTHING.encode()

    def mutate(self, data, random):
        return _mutate_text(data, random, self.words)

    def check(self, data):
        try:
            module = parse(data.decode(errors="replace"))
        except lw.LanewiseError:
            return False
        assert parse(print_module(module)) == module
        return True


class LayoutText:
    words = sorted({*_PIECE.findall(" ".join(_LAYOUTS)), *["@warpid", "@tid", "T", "m", "*", "-", "^", "n"]})

    def seeds(self):
        return (text.encode() for text in _LAYOUTS)

    def mutate(self, data, random):
        return _mutate_text(data, random, self.words)

    def check(self, data):
        with contextlib.suppress(lw.LanewiseError):
            return bool(str(lw.Layout.parse(data.decode(errors="replace"))))
        return False


class LaunchFile:
    def seeds(self):
        yield zipped(members_of(to_bytes(every_form())))

    def mutate(self, data, random):
        try:
            members = members_of(data)
            spec = json.loads(members["launch.json"])
        except Exception:
            return next(self.seeds()) if random.random() < 0.02 else self._damage(data, random)
        name, choice = random.choice(sorted(members)), random.random()
        if choice < 0.15:
            return self._damage(data, random)
        if choice < 0.2:
            del members[name]
        elif choice < 0.45:
            members[name] = self._damage(members[name], random)
        else:
            members["launch.json"] = json.dumps(self._change(spec, random))
        return zipped(members, zipfile.ZIP_STORED)

    def _damage(self, data, random):
        damaged = io.BytesIO(data)
        damaged.seek(random.randrange(len(data) + 1))
        damaged.write(random.choice((random.randbytes(1), b"\xff" * 4, b"\0", b"9", b"-", b"O", b"(", b",")))
        return damaged.getvalue()

    def _change(self, value, random):
        if not (isinstance(value, dict | list) and value) or random.random() < 0.1:
            return random.choice([*_JSON, [value]])
        key = random.choice(sorted(value) if isinstance(value, dict) else range(len(value)))
        key = "args" if isinstance(value, dict) and "args" in value and random.random() < 0.5 else key
        if random.random() < 0.1:
            del value[key]
        else:
            value[key] = self._change(value[key], random)
        return value

    def check(self, data):
        try:
            launch = from_bytes(data)
        except lw.LanewiseError:
            return False
        memory = allocations(launch.copy())
        pack_parameters(launch, allocations(launch), [1 << 40] * len(memory), lambda *_: bytes(128))
        assert list(from_bytes(to_bytes(launch)).buffers) == list(launch.buffers)
        return True


TARGETS = {"ptx": Ptx(), "layout": LayoutText(), "launch": LaunchFile()}
