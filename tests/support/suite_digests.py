"""Digests of a card's answers to the scalar kernels of the instruction suite, which are too large to keep whole.

Run this file on a machine with a GPU to write them again.
"""

import hashlib
import json
import zlib

import numpy as np

import lanewise as lw
from lanewise.backend.conform import scalars
from lanewise.specs.architectures import architecture
from support.paths import RECORDINGS

PATH = RECORDINGS / "scalar" / "digests.json"
ARCH = architecture("sm_90")


def case_of(name):
    lanes = 256 if "pred" in name else 1024 if name.startswith(("set", "cvt")) else 2048
    return scalars.on_registers(
        scalars.groups(ARCH)[name], ARCH, np.random.default_rng(zlib.crc32(name.encode())), lanes
    )


def digest(case, buffers):
    """Of the inputs, the spellings and the outputs so far."""
    hashed = hashlib.sha256()
    for name in sorted(buffers):
        hashed.update(buffers[name].tobytes())
        hashed.update(" ".join(probe.op.spelling for probe in case.rows.get(name, ())).encode())
    return hashed.hexdigest()[:16]


def write(answers_to):
    rows = []
    for name in scalars.groups(ARCH):
        case = case_of(name)
        before = digest(case, case.launch.buffers)
        rows.append(f"{json.dumps(name)}: {json.dumps([before, digest(case, answers_to(name, case.launch))])}")
    PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    write(lambda name, launch: lw.record(launch).recorded)
