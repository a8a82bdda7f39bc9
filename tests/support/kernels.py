"""Every test of the kernel language runs its launches through here.

With LANEWISE_SAVE_LAUNCHES set to a folder, each launch is also saved under it, for tools/record_language.py.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
from pathlib import Path

import lanewise as lw
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.errors import MissingToolError
from lanewise.lang.tile.kernel import TileKernel
from support.paths import ROOT

ARCHITECTURES = ("sm_80", "sm_90")
EXAMPLES = ROOT / "examples"


def run(kernel, grid, *args, arch="sm_90", clean=False, twin=True, **keywords):
    """Compile for `arch`, simulate in place, and return the launch. With `clean`, the checker must find nothing.

    With `twin`, the kernel is also assembled, and saved, for the other architecture if that has its instructions.
    """
    launch, tiles = kernel.launch(grid, *args, arch=arch, **keywords), isinstance(kernel, TileKernel)
    keep(launch, tiles)
    for other in set(ARCHITECTURES) - {arch} if twin else ():
        try:
            second = kernel.launch(grid, *args, arch=other, **keywords)
        except lw.LanewiseError as error:
            assert re.search("(requires?|needs) sm_|not supported on", str(error)), error
        else:
            keep(second, tiles)
    if clean:
        report = lw.check(launch, arch)
        assert report.complete and not report.findings, report
    lw.simulate(launch, arch)
    return launch


def keep(launch, tiles=False):
    """Have ptxas judge the PTX, where it is installed, and save the launch if asked to."""
    target = launch.kernel.module.target
    with contextlib.suppress(MissingToolError):
        assemble(launch.kernel.ptx, target)
    # A recording holds buffers and no printed text, so it would say nothing about a kernel that is there to print.
    if (root := os.environ.get("LANEWISE_SAVE_LAUNCHES")) and "vprintf" not in launch.kernel.ptx:
        # The source would be the whole test file each time, and its path is this machine's.
        ptx = re.sub(r'(\.file\s+\d+\s+")[^"]*[/\\]', r"\1", launch.kernel.ptx)
        code = re.sub(r"\s*\.(loc|file)\b.*", "", ptx)
        digest = hashlib.sha256(b"".join([code.encode(), *(a.tobytes() for a in launch.buffers.values())])).hexdigest()
        bare = lw.Launch(lw.load_ptx(ptx), launch.grid, launch.block, launch.args, launch.shared_bytes)
        folder = Path(root, "tiles" if tiles else "language")
        folder.mkdir(parents=True, exist_ok=True)
        bare.save(folder / f"{launch.kernel.name}_{target}_{digest[:8]}.zip")


def example(name, monkeypatch):
    """An example as a module. Its launches are kept and checked too, and listed in `launches` with their reports."""
    spec = importlib.util.spec_from_file_location(f"example_{name}", EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    simulate = lw.simulate
    launches = module.launches = []

    def checked(launch, arch):
        keep(launch, tiles=name.startswith("tile_"))
        report = lw.check(launch, arch)
        assert report.complete and not report.findings, report
        launches.append((launch, report))
        simulate(launch, arch)

    monkeypatch.setattr(lw, "simulate", checked)
    return module
