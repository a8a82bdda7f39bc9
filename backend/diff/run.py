"""The simulator against the GPU, a recording, or itself as another architecture."""

from __future__ import annotations

from dataclasses import dataclass

from lanewise.backend.compare import Difference, compare
from lanewise.backend.errors import NoGpuError
from lanewise.backend.gpu.run import DEFAULT_TIMEOUT, card
from lanewise.backend.sides import Sides
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.simulate import Run, simulate
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError
from lanewise.specs.host import in_default_mode

from .first_difference import FirstDifference
from .locate import Survey, find_first_difference


@dataclass(frozen=True)
class Diff(Difference):
    """How two runs of a launch differ. It is false when they have the same bits."""

    sides: tuple[str, str] = ("", "")
    first: FirstDifference | None = None  # the first instruction that differs, if it was looked for and found
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self:
            return f"{self.sides[0]} and {self.sides[1]} agree: {super().__str__()}"
        found = [str(self.first)] if self.first else []
        notes = (f"note: {note}" for note in self.notes)
        return "\n".join((f"{self.sides[0]} and {self.sides[1]} differ", self.details(), *found, *notes))


@in_default_mode
def diff(
    launch: Launch,
    arch: str | None = None,
    against: str | None = None,
    *,
    search: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
) -> Diff:
    """Compares the simulator with `against`: "gpu", "recorded", or an architecture to simulate.

    By default that is the GPU, or the launch's recording if there is no GPU, and `arch` is that card's. With `search`,
    a difference is traced to its first instruction, unless the other side is a recording. The arrays are left alone.
    """
    if not isinstance(launch, Launch):
        raise InputTypeError(f"diff takes a Launch, not a {type(launch).__name__}")
    if not launch.buffers:
        raise InputError("the launch has no arrays, so there is nothing to compare")
    against = _default_other(launch) if against is None else against
    if against == "recorded":
        return _against_recording(launch, arch, search)
    if against == "gpu":
        return diff_sides(launch, Sides.with_gpu(arch, timeout, workers=None), search)
    if not (isinstance(against, str) and against.startswith("sm_")):
        raise InputError(f"against is 'gpu', 'recorded' or an architecture such as 'sm_80', not {against!r}")
    arch = arch or ("sm_80" if against == "sm_90" else "sm_90")
    return diff_sides(launch, Sides.with_simulator(arch, against, workers=None), search)


def diff_sides(launch: Launch, sides: Sides, search: bool = True) -> Diff:
    arch, outputs = sides.arch.name, (launch.copy(), launch.copy())
    runs = sides.simulator(outputs[0]), sides.reference(outputs[1])
    print(end="".join(run.printed for run in runs if isinstance(run, Run)))
    difference = compare(outputs[0].buffers, outputs[1].buffers, sides.labels[1])
    first: FirstDifference | None = None
    notes: list[str] = []
    if difference and search:
        survey = Survey.of(launch, arch, difference)
        try:
            first, notes = find_first_difference(launch, sides, outputs, survey)
        except LanewiseError as error:
            notes = [f"the search for the first instruction failed, as the traced kernel did not run: {error}"]
        if not (first and first.is_origin):
            notes.append(_written_by(survey))
    return _report(difference, arch, f"the {sides.name}" if sides.is_card else sides.name, first, notes, str(runs[0]))


def _default_other(launch: Launch) -> str:
    try:
        card()
    except NoGpuError as error:
        if launch.recorded is None:
            raise NoGpuError(f"{error}, and the launch has no recorded outputs to compare with") from None
        return "recorded"
    return "gpu"


def _against_recording(launch: Launch, arch: str | None, search: bool) -> Diff:
    if launch.recorded is None:
        raise InputError("the launch has no recorded outputs; `lanewise record` adds them")
    if not launch.has_current_recording:
        raise InputError("the launch's arrays have changed since its recording, as running it does; load it again")
    origin = launch.notes.get("recorded") or {}
    arch = arch or origin.get("arch") or "sm_90"
    output = launch.copy()
    premises = str(simulate(output, arch))
    difference = compare(output.buffers, launch.recorded, "recorded")
    notes = []
    if difference and search:
        notes = [
            _written_by(Survey.of(launch, arch, difference)),
            "finding the first instruction that differs takes a GPU",
        ]
    if origin.get("repeatable") is False:
        notes.append("the GPU itself gave different bits from run to run")
    title = f"the recording of the {origin['gpu']}" if "gpu" in origin else "the recording"
    return _report(difference, arch, title, None, notes, premises)


def _written_by(survey: Survey) -> str:
    if survey.writer is None:
        return "in the simulator nothing writes the first element that differs"
    return "the first element that differs is last written at {}, by {}".format(*survey.writer)


def _report(
    found: Difference, arch: str, title: str, first: FirstDifference | None, notes: list[str], premises: str
) -> Diff:
    if found and premises:
        notes = [*notes, f"the simulator {premises}"]
    return Diff(found.buffers, found.compared, found.reference, (f"simulated {arch}", title), first, tuple(notes))
