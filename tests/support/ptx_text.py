"""Small kernels written as PTX text."""

import math

import lanewise as lw

HEADER = ".version 8.3\n.target sm_80\n.address_size 64\n"


def module_text(body="", parameters="", before="", directives=""):
    """The body starts on line 5, unless `before` has several lines."""
    return f"{HEADER}{before} .visible .entry k({parameters}) {directives} {{\n{body}\nret;\n}}\n"


def kernel_of(*args, **kwargs):
    return lw.load_ptx(module_text(*args, **kwargs))


def over_array(body, before=""):
    """A kernel of one array of words: %base is the array, %i the thread's number in the grid, %at its own word."""
    start = (
        ".reg .b64 %base, %at, %rd<9>; .reg .b32 %i, %r<9>; .reg .f32 %f<9>; .reg .pred %p<4>;"
        "ld.param.u64 %base, [x]; cvta.to.global.u64 %base, %base; mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x;"
        "mov.u32 %i, %tid.x; mad.lo.u32 %i, %r0, %r1, %i; mad.wide.u32 %at, %i, 4, %base;"
    )
    return kernel_of(start + body, ".param .u64 x", before)


def is_on(arch, form):
    """False for a form that only other cards have. One with very many spellings is not searched."""
    if isinstance(form.requires, str):
        return arch.has(form.requires)
    return math.prod(len(field.words) + field.optional for field in form.fields) > 1000 or any(form.spellings(arch))
