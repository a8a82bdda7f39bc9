"""What a card tells a kernel about itself, and where it puts shared memory and parameters."""

from __future__ import annotations

import numpy as np

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.specs.architectures import Architecture

VARIES_BY_PRODUCT = ("%nsmid",)

_REGISTERS = ["%nsmid", "%nwarpid", "%total_smem_size", "%dynamic_smem_size"]
_REGISTERS += [f"%reserved_smem_offset_{name}" for name in ("begin", "end", "cap", "0", "1")]
_QUESTIONS = {name: f"mov.u32 r, {name};" for name in _REGISTERS} | {
    "the first shared variable": "mov.u32 r, first; st.volatile.shared.u8 [first], 1;",
    "dynamic shared memory": "mov.u32 r, dynamic;",
    "a parameter aligned to 64": "mov.u64 d, aligned; cvt.u32.u64 r, d;",
    "its generic address, modulo 64": "mov.u64 d, aligned; cvta.param.u64 d, d; cvt.u32.u64 r, d; and.b32 r, r, 63;",
}


def questions(arch: Architecture, shared_bytes: int) -> tuple[list[str], Launch]:
    """Their names, and a launch that leaves a word for each in its buffer `answers`."""
    body = "\n".join(f"{code} st.global.u32 [a+{4 * i}], r;" for i, code in enumerate(_QUESTIONS.values()))
    text = f""".version 8.0
.target {arch}
.address_size 64
.shared .b8 first[13];
.extern .shared .align 4 .b8 dynamic[];
.entry k(.param .u64 answers, .param .align 64 .b8 aligned[8]) {{
.reg .b64 a, d; .reg .b32 r; ld.param.u64 a, [answers];
{body}
}}"""
    arguments = [np.zeros(len(_QUESTIONS), np.uint32), bytes(8)]
    return list(_QUESTIONS), Launch(Kernel.from_text(text), 1, 1, arguments, shared_bytes)
