import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * factor, at < n)


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.jit
def unmasked(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


@triton.jit
def collide(out, step):
    tl.store(out + tl.program_id(0) * step, tl.program_id(0))


def scaled(x, factor=2.0):
    out = x.new_empty(x.shape)
    scale[(triton.cdiv(x.numel(), 128),)](x.contiguous(), out, x.numel(), factor, BLOCK=128)
    return out
