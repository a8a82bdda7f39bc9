"""The tile level of the kernel language: `import lanewise.tile as lt`. Element types are lanewise's own."""

from .lang.arithmetic import cdiv
from .lang.ids import cta_count as num_blocks, cta_id as bid
from .lang.program import const
from .lang.tile.errors import TileTypeError, TileUnsupportedFeatureError
from .lang.tile.functions import (
    absolute as abs,
    ceil,
    cos,
    exp,
    exp2,
    floor,
    fma,
    isnan,
    log,
    log2,
    maximum,
    minimum,
    power as pow,
    rsqrt,
    sin,
    sqrt,
    tanh,
    where,
)
from .lang.tile.kernel import kernel
from .lang.tile.memory import atomic, gather, load, num_tiles, scatter, store
from .lang.tile.printing import printf
from .lang.tile.products import matmul, mma
from .lang.tile.reductions import argmax, argmin, cumprod, cumsum, max_ as max, min_ as min, prod, sum_ as sum
from .lang.tile.shapes import arange, bitcast, cat, expand_dims, extract, full, ones, permute, reshape, transpose, zeros
from .lang.tile.tiles import broadcast_to

__all__ = [
    "TileTypeError",
    "TileUnsupportedFeatureError",
    "abs",
    "arange",
    "argmax",
    "argmin",
    "atomic",
    "bid",
    "bitcast",
    "broadcast_to",
    "cat",
    "cdiv",
    "ceil",
    "const",
    "cos",
    "cumprod",
    "cumsum",
    "exp",
    "exp2",
    "expand_dims",
    "extract",
    "floor",
    "fma",
    "full",
    "gather",
    "isnan",
    "kernel",
    "load",
    "log",
    "log2",
    "matmul",
    "max",
    "maximum",
    "min",
    "minimum",
    "mma",
    "num_blocks",
    "num_tiles",
    "ones",
    "permute",
    "pow",
    "printf",
    "prod",
    "reshape",
    "rsqrt",
    "scatter",
    "sin",
    "sqrt",
    "store",
    "sum",
    "tanh",
    "transpose",
    "where",
    "zeros",
]
