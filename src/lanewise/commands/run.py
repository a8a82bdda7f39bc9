"""The commands that simulate launches: run, replay and demo."""

from __future__ import annotations

import time
from importlib.resources import as_file, files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lanewise.inputs import Case, Given, is_same_file, refuse_overwriting
from lanewise.options import (
    Arch,
    Cases,
    Chosen,
    Limit,
    Scheduler,
    Seed,
    Workers,
    chosen_ctas,
    executor_at,
    launch_files,
    option_groups,
    over_files,
)
from lanewise.specs.errors import InputError

if TYPE_CHECKING:
    from lanewise.ptx.launches.launch import Launch


@option_groups
def run(
    case: Case,
    given: Given,
    arch: Arch = "sm_90",
    out: Annotated[Path | None, typer.Option(help="Save each buffer in this folder, as NAME.npy.")] = None,
    save: Annotated[Path | None, typer.Option(help="Save the launch, before it runs, as a launch file.")] = None,
    cta: Chosen = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_instructions: Limit = None,
    schedule: Seed = None,
) -> None:
    """Simulate a launch, and show the buffers that it changed."""
    import numpy as np

    from lanewise.sim.plan import MAX_INSTRUCTIONS
    from lanewise.sim.simulate import simulate

    launch = given.launch(case, arch)
    inputs = [case, *given.files.values()]
    if save:
        refuse_overwriting(save, inputs)
        launch.save(save)
    before = {name: array.tobytes() for name, array in launch.buffers.items()}
    started = time.perf_counter()
    with executor_at(scheduler) as executor:
        limit = max_instructions or MAX_INSTRUCTIONS
        result = simulate(
            launch, arch, workers, ctas=chosen_ctas(cta), executor=executor, max_instructions=limit, schedule=schedule
        )
    print(f"{launch.kernel.name}: ran on a simulated {arch} in {time.perf_counter() - started:.2f} s")
    if str(result):
        print(f"note: {result}")
    changed = {name: array for name, array in launch.buffers.items() if array.tobytes() != before[name]}
    for name, array in changed.items():
        print(f"{name}: {array.dtype}{list(array.shape)}\n{np.array2string(array, threshold=24)}")
    if out:
        from lanewise.ptx.launches.writer import save_array

        targets = {name: out / f"{name}.npy" for name in launch.buffers}
        for name, file in given.files.items():
            if name not in changed and is_same_file(file, targets[name]):
                del targets[name]  # it is there already
        for target in targets.values():
            refuse_overwriting(target, inputs)
        out.mkdir(parents=True, exist_ok=True)
        for name, target in targets.items():
            save_array(launch.buffers[name], target)


def replay_one(launch: Launch, arch: str | None, workers: int | None, schedule: int | None = None) -> tuple[int, str]:
    """The exit code and the line for one recording."""
    from lanewise.backend.compare import compare
    from lanewise.sim.simulate import simulate

    if launch.recorded is None:
        raise InputError("it holds no recorded outputs; `lanewise record` adds them")
    card = launch.notes.get("recorded")
    started = time.perf_counter()
    arch = arch or (card.get("arch") if isinstance(card, dict) else None) or "sm_90"
    result = simulate(launch, arch, workers, schedule=schedule)
    seconds = time.perf_counter() - started
    if difference := compare(launch.buffers, launch.recorded, "GPU"):
        return 1, f"DIFFERS: {difference}" + (f" ({result})" if str(result) else "")
    return 0, f"same bits, {seconds:.2f} s"


def replay(
    paths: Cases,
    arch: Annotated[str | None, typer.Option(help="The card to model. By default, the one that was recorded.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    schedule: Seed = None,
) -> None:
    """Simulate recorded launches and compare every bit. Exit code 1 on any difference, 2 on bad input."""
    cases = launch_files(paths)
    codes = []
    for path, code, text in over_files(replay_one, cases, scheduler, arch, workers, schedule):
        print(f"{path}: {text}", flush=True)
        codes.append(code)
    print(f"{codes.count(0)} of {len(cases)} have the GPU's bits")
    raise typer.Exit(1 if 1 in codes else max(codes))


def demo() -> None:
    """Simulate a Triton tensor-core matmul, and compare it bit for bit with an H100's recording."""
    from lanewise.backend.compare import compare
    from lanewise.ptx.launches.launch import Launch
    from lanewise.sim.simulate import simulate

    with as_file(files("lanewise") / "demo.zip") as path:
        launch = Launch.load(path)
    assert launch.recorded is not None
    print(launch.notes["about"], flush=True)
    outputs = [name for name, array in launch.buffers.items() if array.tobytes() != launch.recorded[name].tobytes()]
    simulate(launch.copy(), workers=1, ctas=[0])  # loads the compiled code, which is not the simulation's time
    started = time.perf_counter()
    simulate(launch, workers=1)
    print(f"Simulated on one CPU core in {time.perf_counter() - started:.2f} s.")
    if difference := compare(launch.buffers, launch.recorded, "GPU"):
        print(difference.details())
        raise typer.Exit(1)
    count = sum(launch.buffers[name].size for name in outputs)
    print(f"All {count:,} results have the bits recorded on an {launch.notes['recorded']['gpu']}.")


COMMANDS = [demo, run, replay]
