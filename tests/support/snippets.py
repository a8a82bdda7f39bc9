"""Launches from a few lines of PTX.

A snippet may use %p0-9, %h0-31 (b16), %r0-63 (b32), %d0-31 (b64) and %q0-3 (b128). Argument i is in %ai if it is
an array, and in %ni if it is an integer; a tensor map's generic address is in %ai. %t is the thread's number in
its CTA, %g its number in the grid, and %wi the address of word %g of array i.
"""

import numpy as np

import lanewise as lw

TEMPLATE = """.version {version}
.target {target}
.address_size 64
{module}
.visible .entry snippet({parameters})
{{
.reg .pred %p<10>; .reg .b16 %h<32>; .reg .b32 %r<64>, %n<8>, %t, %g, %s<3>; .reg .b64 %d<32>, %a<8>, %w<8>;
.reg .b128 %q<4>;
mov.u32 %t, %tid.x; mov.u32 %s0, %ctaid.x; mov.u32 %s1, %ntid.x; mad.lo.u32 %g, %s0, %s1, %t;
{prologue}
{body}
ret;
}}
"""


def snippet(body, *args, grid=1, block=32, module="", target="sm_90a", version="8.7", **options):
    parameters, prologue = [], []
    for i, arg in enumerate(args):
        if isinstance(arg, lw.TensorMap):
            parameters.append(f".param .align 64 .b8 arg{i}[128]")
            prologue.append(f"mov.u64 %a{i}, arg{i}; cvta.param.u64 %a{i}, %a{i};")
        elif isinstance(arg, np.ndarray):
            parameters.append(f".param .u64 arg{i}")
            prologue.append(f"ld.param.u64 %a{i}, [arg{i}]; mad.wide.u32 %w{i}, %g, 4, %a{i};")
        else:
            parameters.append(f".param .u32 arg{i}")
            prologue.append(f"ld.param.u32 %n{i}, [arg{i}];")
    text = TEMPLATE.format(
        version=version,
        target=target,
        module=module,
        parameters=", ".join(parameters),
        prologue=" ".join(prologue),
        body=body,
    )
    return lw.Launch(lw.load_ptx(text), grid, block, args, **options)


def words(body, count=None, *, grid=1, block=32, arch="sm_90", **options):
    """Runs a snippet with one zeroed array of u32, a word for each thread, and returns the array."""
    out = np.zeros(count or grid * block, np.uint32)
    lw.simulate(snippet(body, out, grid=grid, block=block, **options), arch)
    return out


def line_of(launch, text):
    """The number of the PTX line that holds `text`."""
    return next(i for i, line in enumerate(launch.kernel.ptx.split("\n"), 1) if text in line)
