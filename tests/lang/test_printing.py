"""printf in kernels of both levels."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import lanewise as lw
import lanewise.tile as lt
from support.kernels import keep, run


def test_each_thread_that_gets_there_prints_its_values(capsys):
    @lw.kernel(threads=32)
    def show(x: lw.bf16[32], n: lw.i32):
        t = lw.thread_id()
        for i in range(n):
            if t < 2:
                lw.printf('%s "é" 100%% i=%d t=%2d x=%.3f\n', "50%", i, t, x[t])

    run(show, 1, np.linspace(-1, 30, 32).astype(bfloat16), 2, clean=True)
    wanted = [f'50% "é" 100% i={i} t={t:2} x={t - 1:.3f}' for i in range(2) for t in range(2)]
    assert capsys.readouterr().out.splitlines()[-4:] == wanted


def test_a_conversion_takes_its_size_and_sign_from_the_value(capsys):
    @lw.kernel(threads=1)
    def show(a: lw.i8, b: lw.i64, c: lw.u32, d: lw.f64, e: lw.e4m3[1]):
        lw.printf("%d %d %ld %x %.17g %g %d %.1f %.17g\n", a, b, c, c, d, e[0], a < 0, a, 0.1)

    run(show, 1, -3, -(2**40), 2**32 - 1, 1 / 3, np.array([1.5]).astype(lw.e4m3.dtype))
    assert capsys.readouterr().out == f"-3 {-(2**40)} 4294967295 ffffffff {1 / 3:.17g} 1.5 1 -3.0 {0.1:.17g}\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lw.printf("%f %f", x), "takes 2 values"),
        (lambda x: lw.printf("%d", x), "takes an integer"),
        (lambda x: lw.printf("%n", x), "no conversion"),
        (lambda x: lw.printf("%s", x), "takes text"),
        (lambda x: lw.printf(x), "a template"),
        (lambda x: lw.printf(f"{x}"), "f-string"),
        (lambda x: lw.printf("%f" * 33, *[x] * 33), "at most 32"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(call, message):
    @lw.kernel
    def show(x: lw.f32):
        call(x)

    with pytest.raises(lw.LanewiseError, match=message):
        show.compile()


@pytest.mark.parametrize("shape", [(2, 4), (16, 32)])
def test_a_tile_prints_each_element_once_with_its_index(shape, capsys):
    @lt.kernel
    def show(x, SHAPE: lt.const):
        lt.printf("block %d\n", lt.bid(0))
        tile = lt.load(x, (0, 0), SHAPE)
        lt.printf("%g %g\n", tile, tile * 2)

    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    launch = show.launch(1, x, shape)
    keep(launch)
    lw.simulate(launch)
    first, *lines = capsys.readouterr().out.splitlines()
    assert first == "block 0"
    assert sorted(lines) == sorted(f"[{i}, {j}] {v:g} {2 * v:g}" for (i, j), v in np.ndenumerate(x))
