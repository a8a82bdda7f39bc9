"""A card's answers to the scalar and memory kernels of the instruction suite, whose operands each test draws anew.

The answers are too large to keep whole, so they are kept as digests. The few kernels that ptxas gets wrong are launch
files. Run as `REMAKE` says, this module records both again.
"""

import hashlib
import json
import zlib

import numpy as np

import lanewise as lw
from lanewise.backend.conform import scalars, suite
from lanewise.backend.pipeline import ahead
from lanewise.specs.architectures import architecture
from support.paths import RECORDINGS, ROOT

PATH = RECORDINGS / "scalar" / "digests.json"
MEMORY_PATH = RECORDINGS / "engine" / "digests.json"
ARCH = architecture("sm_90")
PTXAS_FAULTS = (
    "madc_u64_u64_u64_pred_constants",
    "neg_f32_constants",
    "set_b16_b16_guarded",
    "shl_b16_u32_constants",
    "slct_s32_s32_s32_constants",
    "testp_f32_guarded",
)
REMAKE = "PYTHONPATH=src:tests python -m support.suite_digests"
NUMPY = "2.4"  # a release that draws the recorded operands; numpy does not promise its Generator's streams


def changed(name):
    """What to tell someone whose suite no longer asks what the card answered."""
    return (
        f"the operands or spellings of {name} are not those that the card answered, so its evidence no longer holds.\n"
        f"This is numpy {np.__version__}, and another release may draw other random numbers: if the test passes after "
        f"`pip install 'numpy=={NUMPY}.*'`, that is the cause, and the simulator is not at fault.\n"
        "Otherwise backend/conform or the instruction table has changed. Undo that, or, on a machine with an sm_90 "
        f"card, run `{REMAKE}`. After recording with a newer numpy, update NUMPY in that module."
    )


def case_of(name):
    lanes = 256 if "pred" in name else 1024 if name.startswith(("set", "cvt")) else 2048
    return scalars.on_registers(
        scalars.groups(ARCH)[name], ARCH, np.random.default_rng(zlib.crc32(name.encode())), lanes
    )


def memory_case(name):
    return suite.make(name, ARCH, 0, 512)


def fault_case(name):
    return suite.make(name, ARCH, 0, 128)


def fault_path(name):
    return ROOT / "tests" / "backend" / "fuzz" / "ptxas_faults" / f"{name}.zip"


def digest(case, buffers):
    """Of the inputs, the spellings and the outputs so far."""
    hashed = hashlib.sha256()
    for name in sorted(buffers):
        hashed.update(buffers[name].tobytes())
        hashed.update(" ".join(probe.op.spelling for probe in case.rows.get(name, ())).encode())
    return hashed.hexdigest()[:16]


def answers(make, names):
    """The text of a file of digests."""

    def row(name):
        case = make(name)
        before = digest(case, case.launch.buffers)
        return f"{json.dumps(name)}: {json.dumps([before, digest(case, lw.record(case.launch).recorded)])}"

    return "{\n" + ",\n".join(future.result() for _, future in ahead(row, names)) + "\n}\n"


def write():
    """Records everything before it replaces anything."""
    faults = {name: lw.record(fault_case(name).launch) for name in PTXAS_FAULTS}
    scalar, memory = answers(case_of, scalars.groups(ARCH)), answers(memory_case, suite.memory_kernels(ARCH))
    PATH.write_text(scalar)
    MEMORY_PATH.write_text(memory)
    for name, recording in faults.items():
        recording.save(fault_path(name))


if __name__ == "__main__":
    write()
