"""Holds the graph that the result prover makes of a kernel to what the simulator computes."""

import runpy

import numpy as np

import lanewise as lw
from lanewise.verify.results.doubles import Valuation
from lanewise.verify.results.graph import Graph
from lanewise.verify.results.running import follow
from lanewise.verify.results.sides import GraphInputs
from support.paths import ROOT
from support.snippets import line_of, snippet


def named(body, *, grid=1, block=32, module="", cluster=None, arch="sm_90", **buffers):
    """A snippet whose arrays have names."""
    options = {
        "module": module,
        "cluster": cluster,
        "target": f"{arch}a",
        "version": "8.7" if arch == "sm_90" else "8.8",
    }
    return snippet(body, *buffers.values(), grid=grid, block=block, buffers=buffers, **options)


def edited(launch, line, text):
    lines = launch.kernel.ptx.split("\n")
    lines[line - 1] = text
    twin = launch.copy()
    twin.kernel = lw.load_ptx("\n".join(lines))
    return twin


def modelled(launch, names, fixed=(), rounding=2.0**-52, arch="sm_90"):
    """For each buffer: what the simulator leaves there, the graph's value (NaN if not followed), and its error."""
    graph = Graph()
    inputs = GraphInputs(graph, launch, fixed)
    run = follow(graph, inputs, launch, arch)
    nodes = {name: run.nodes(name) for name in names}
    valuation = Valuation(graph, *nodes.values())
    for cells, numbers in inputs.numbered():
        data = inputs.allocations[cells.allocation].data[cells.start : cells.end]
        with np.errstate(invalid="ignore"):
            valuation.values[numbers] = data.view(cells.held)
    valuation.run(rounding)
    return {name: (run.after.buffers[name], *valuation.at(nodes[name])) for name in names}


def assert_shown(proof, claim, arch="sm_90"):
    """The refutation's launch gives what the proof says, and that is not what the claim gives in numpy."""
    assert proof.verdict == "refuted", proof
    facts = proof.counterexample
    names = {
        name: array.astype(array.dtype if ".view(" in claim else np.float64)
        for name, array in proof.launch.buffers.items()
    }
    with np.errstate(all="ignore"):
        exec(claim, names := names | {"np": np})
    lw.simulate(shown := proof.launch.copy(), arch)
    wanted = np.broadcast_to(names[facts["buffer"]], shown.buffers[facts["buffer"]].shape)[facts["index"]]
    got = float(shown.buffers[facts["buffer"]][facts["index"]])
    np.testing.assert_allclose([got, wanted], [facts["got"], facts["wanted"]], rtol=1e-5, atol=1e-12)
    assert got != wanted


def small_matmul():
    kernel = runpy.run_path(str(ROOT / "examples" / "tile_matmul.py"))["matmul"]
    arrays = (np.zeros(shape, np.float16) for shape in ((30, 64), (64, 32), (30, 32)))
    return kernel.launch(1, *arrays, 32, 32, 32, arch="sm_80")  # with no mbarriers, one schedule checks it


def with_trans(launch):
    """With a stray .trans on its first ldmatrix of A."""
    line = line_of(launch, "x4.shared")
    return edited(launch, line, launch.kernel.ptx.split("\n")[line - 1].replace("x4.", "x4.trans."))
