"""Results do not depend on the host: its floating-point mode, its cache of compiled code, or how a process ends."""

import contextlib
import ctypes
import inspect
import os
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
import lanewise.tile as lt
from lanewise.sim import plan, simulate
from lanewise.sim.engine.staging import StagedRegion
from lanewise.sim.workers.pool import processes
from lanewise.specs.errors import SetupError
from lanewise.specs.host import in_default_mode
from support.paths import ROOT
from support.snippets import snippet

on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR")
MODES = {"flush": 0x8000, "denormals are zero": 0x40, "down": 0x2000, "up": 0x4000, "zero and both": 0xE040}
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")])}


def mxcsr(bits=None):
    """Returns this thread's mode, and then sets it if bits are given."""
    libm, state = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    libm.fegetenv(state)
    before = state[7] & 0xE040
    if bits is not None:
        state[7] = state[7] & ~0xE040 | bits
        libm.fesetenv(state)
    return before


@contextlib.contextmanager
def mode(bits):
    mxcsr(bits)
    try:
        yield
    finally:
        mxcsr(0)


TINY, THIRD = 1e-40, 1 / 3
VALUES = np.concatenate([np.arange(1, 33) * TINY, np.arange(1, 33) * THIRD]).astype(np.float32)
MATRIX = (np.random.default_rng(0).standard_normal((16, 16)) * np.float64(1e-20)).astype(np.float32)
HALVES, DOUBLES = np.random.default_rng(1).standard_normal((16, 16)).astype(np.float16), MATRIX.astype(float) * 1e-140
BODY = """ld.global.f32 %r0, [%w0]; add.f32 %r1, %r0, 1e-41; div.full.f32 %r2, %r1, 0.3 * 1.1; mul.f32 %r3, %r2, %r0;
    add.f32 %r3, %r3, %r2; ld.global.f32 %r4, [least]; add.f32 %r3, %r3, %r4; st.global.f32 [%w0], %r3;"""


def arithmetic(body=BODY):
    return snippet(body, VALUES.copy(), grid=2, module=".global .f32 least = 1e-44;", fmad=True)


def simulated(launch, **options):
    lw.simulate(launch, **options)
    return [array.tobytes() for array in launch.buffers.values()]


def on_an_executor():
    with ThreadPoolExecutor(2, initializer=mxcsr, initargs=(mxcsr(),)) as executor:
        return simulated(arithmetic(), executor=executor)


def checked():
    """Whether there is a race depends on a subnormal sum."""
    body = "ld.global.f32 %r0, [%w0]; add.f32 %r0, %r0, %r0; setp.lt.f32 %p0, %r0, 1e-39; @%p0 st.global.u32 [%a0], %t;"
    return str(lw.check(arithmetic(body)))


def debugged():
    with lw.debug(arithmetic()) as debugger:
        debugger.run_to(opcode="st")
        return debugger.register("%r3").tobytes(), debugger.register("%r3", np.float32).tobytes()


def thread_level():
    @lw.kernel(threads=64)
    def scale(x: lw.f32[64], by: lw.f32):
        x[lw.thread_id()] = lw.log(x[lw.thread_id()] * (THIRD * THIRD) + TINY) * by + TINY * THIRD

    launch = scale.launch(1, VALUES.copy(), THIRD)
    return launch.kernel.ptx, simulated(launch)


def tile_level():
    @lt.kernel
    def scale(x, by):
        lt.store(x, (0,), lt.load(x, (0,), (64,)) * (THIRD * THIRD) + TINY + by)

    return simulated(scale.launch(1, VALUES.copy(), TINY))


def saved():
    kernel = lw.load_ptx(".version 8.0\n.target sm_80\n.entry k(.param .f32 a, .param .f32 b, .param .f64 c) { ret; }")
    rebuild, arguments = lw.Launch(kernel, 1, 1, [TINY, THIRD, 2**53 + 1]).__reduce__()
    return [argument.tobytes() for argument in rebuild(*arguments).args]


def on_a_device():
    device, body = lw.Device(), "ld.global.f32 %r0, [%w0]; div.full.f32 %r0, %r0, 3.0; st.global.f32 [%w0], %r0;"
    x = device.array(VALUES)
    device.load(arithmetic(body).kernel).run(None, 2, 32, [x])
    return x.tobytes()


def proved():
    """The claim is false only because of subnormals."""
    launch = snippet("ld.global.f32 %r0, [%w0]; st.global.f32 [%w1], %r0;", VALUES[:32], np.zeros(32, np.float32))
    return str(lw.prove_result(launch, "arg1 = 0 * arg0", fixed=["arg0"]))


def compared():
    with pytest.raises(AssertionError) as error:
        lw.assert_same_bits(VALUES, VALUES[::-1])
    return str(error.value), str(lw.show(VALUES.reshape(8, 8), against=VALUES[::-1].reshape(8, 8)))


ENTRIES = {
    "simulate": lambda: simulated(arithmetic(), workers=1),
    "workers": lambda: simulated(arithmetic(), workers=2),
    "executor": on_an_executor,
    "device": on_a_device,
    "check": checked,
    "proof": proved,
    "debug": debugged,
    "mma": lambda: [
        lw.mma(a, a, np.zeros((), c)).tobytes() for a, c in [(MATRIX, "f4"), (HALVES, "f2"), (DOUBLES, "f8")]
    ],
    "explain_mma": lambda: str(lw.explain_mma(MATRIX, MATRIX, VALUES[0], (0, 0))),
    "thread level": thread_level,
    "tile level": tile_level,
    "arguments and files": saved,
    "comparisons": compared,
}


@on_x86_linux
@pytest.mark.parametrize("entry", ENTRIES)
def test_the_threads_floating_point_mode_changes_nothing_and_is_restored(entry, monkeypatch):
    monkeypatch.setattr(plan, "BATCH_THREADS", 32)
    monkeypatch.setattr(simulate, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(simulate, "WORTHWHILE_SECONDS", 0)
    expected = ENTRIES[entry]()
    for name, bits in MODES.items():
        with mode(bits):
            found, after = ENTRIES[entry](), mxcsr()
        assert (found, after) == (expected, bits), name


def test_every_public_function_sets_the_mode():
    """Those of the language run inside a kernel, which has set it, and `emulate` computes nothing."""
    functions = {name: found for name in lw.__all__ if inspect.isfunction(found := getattr(lw, name))}
    unmarked = {name for name, found in functions.items() if found.__code__ is not in_default_mode(print).__code__}
    assert {name for name in unmarked if not functions[name].__module__.startswith("lanewise.lang.")} == {"emulate"}


@on_x86_linux
def test_the_mode_is_restored_after_an_error():
    with mode(MODES["up"]):
        with pytest.raises(lw.LanewiseError):
            lw.simulate(snippet("trap;"))
        assert mxcsr() == MODES["up"]


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=ENVIRONMENT | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@on_x86_linux
def test_modules_that_are_first_imported_in_another_mode_have_their_usual_constants(tmp_path):
    script = """
import ctypes, sys, numpy
libm, state = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
libm.fegetenv(state); state[7] |= int(sys.argv[1]); libm.fesetenv(state)
import lanewise.tile, lanewise as lw
libm.fesetenv(ctypes.c_void_p(-1))

@lanewise.tile.kernel
def wave(x):
    lanewise.tile.store(x, (0,), lanewise.tile.log(lanewise.tile.sin(lanewise.tile.load(x, (0,), (32,)))))

print(*(wave.build(numpy.zeros(32, dtype)).kernel.ptx for dtype in ("f4", "f8")))
"""
    # With no bytecode to hand, the literals are read too.
    assert python(script, MODES["zero and both"], PYTHONPYCACHEPREFIX=str(tmp_path)) == python(script, 0)


CACHED = """
import resource, signal, sys
if sys.argv[1:]:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
import numpy as np, module
print(module.twice(np.arange(3)).tolist(), module.twice(np.ones(1)).tolist(), end=' ')
print(sum(module.twice.dispatcher.stats.cache_hits.values()))
"""


def cut_short(folder, pattern):
    for path in folder.rglob(pattern):
        os.truncate(path, 100)


def change_a_byte(folder):
    for path in folder.rglob("*.nbc"):
        data = bytearray(path.read_bytes())
        data[data.index(b"\x7fELF") + 100 if b"\x7fELF" in data else 500] ^= 1
        path.write_bytes(data)


def swap(folder):
    first, second = folder.rglob("*.nbc")
    one, other = first.read_bytes(), second.read_bytes()
    first.write_bytes(other), second.write_bytes(one)


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_cache_that_is_full_or_damaged_is_compiled_again_and_mended(tmp_path):
    source = "from lanewise.sim.numerics.compiled import compiled\n@compiled\ndef twice(x): return x + x\n"
    (tmp_path / "module.py").write_text(source)

    def hits(*arguments):
        path = os.pathsep.join([str(tmp_path), ENVIRONMENT["PYTHONPATH"]])
        *results, count = python(CACHED, *arguments, NUMBA_CACHE_DIR=str(tmp_path), PYTHONPATH=path).rsplit(" ", 1)
        assert results == ["[0, 2, 4] [2.0]"]
        return int(count)

    assert (hits("full"), hits(), hits()) == (0, 0, 2)
    for damage in (lambda f: cut_short(f, "*.nbc"), lambda f: cut_short(f, "*.nbi"), change_a_byte, swap):
        damage(tmp_path)
        assert hits() == 0
    assert hits() == 2


def test_a_second_process_compiles_nothing():
    script = """
import sys, lanewise as lw
sys.stderr = sys.stdout
lw.simulate(lw.Launch.load(sys.argv[1]))
"""
    path = ROOT / "src/lanewise/demo.zip"
    assert [python(script, path) for _ in range(2)][1] == ""


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGALRM")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGALRM"])
def test_a_signal_during_the_commit_leaves_a_whole_result(name, monkeypatch, request):
    number, commit = getattr(signal, name), StagedRegion.commit
    earlier = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, earlier))
    monkeypatch.setattr(StagedRegion, "commit", lambda region: (commit(region), signal.raise_signal(number)))
    x, y = np.zeros(32, np.uint32), np.zeros(32, np.uint32)
    with pytest.raises(KeyboardInterrupt):
        lw.simulate(snippet("st.global.u32 [%w0], 1; st.global.u32 [%w1], 1;", x, y))
    assert x.all() and y.all() and signal.getsignal(number) is signal.default_int_handler


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_end_with_a_parent_that_is_killed():
    script = """
import multiprocessing, time
from lanewise.sim.workers.pool import processes
with processes(2) as pool:
    busy = pool.submit(time.sleep, 600)
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    busy.result()
"""
    with subprocess.Popen([sys.executable, "-c", script], env=ENVIRONMENT, stdout=subprocess.PIPE) as parent:
        workers = [int(word) for word in parent.stdout.readline().split()]
        parent.kill()
    for _ in range(600):
        if not any(map(is_running, workers)):
            break
        time.sleep(0.1)
    left = list(filter(is_running, workers))
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert len(workers) == 2 and left == []


def test_a_worker_that_dies_is_the_machines_fault_and_not_the_kernels():
    with pytest.raises(SetupError, match="a worker process died"), processes(1) as pool:
        pool.submit(os._exit, 1).result()
