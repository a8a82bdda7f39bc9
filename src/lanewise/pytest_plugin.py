"""One test body for the simulator and the GPU. pytest loads this for every project, so it imports little."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from lanewise.ptx.launches.launch import Launch


@dataclass(frozen=True)
class Runner:
    """Runs a launch, and writes into its arrays. `arch` is the card's, or the one simulated: compile for it."""

    arch: str
    is_gpu: bool

    def __call__(self, launch: Launch) -> None:
        __tracebackhide__ = True
        if self.is_gpu:
            from lanewise.backend.gpu.run import run_on_gpu

            run_on_gpu(launch)
        else:
            from lanewise.sim.simulate import simulate

            simulate(launch, self.arch)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lanewise")
    group.addoption("--lanewise-arch", action="append", metavar="ARCH", help="simulate this card (sm_90); may repeat")
    group.addoption("--lanewise-require-gpu", action="store_true", help="fail, rather than skip, where there is no GPU")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "run_launch" in metafunc.fixturenames:
        simulated = metafunc.config.getoption("lanewise_arch") or ["sm_90"]
        metafunc.parametrize("run_launch", [*dict.fromkeys(simulated), "gpu"], indirect=True)


@pytest.fixture
def run_launch(request: pytest.FixtureRequest) -> Runner:
    """A function that runs a launch. The test runs on the simulator, and again on the GPU where there is one."""
    return request.getfixturevalue("run_on_card") if request.param == "gpu" else Runner(request.param, is_gpu=False)


@pytest.fixture(scope="session")
def run_on_card(request: pytest.FixtureRequest) -> Runner:
    """A function that runs a launch on the GPU. The test is skipped where there is none."""
    from lanewise.backend.errors import NoGpuError
    from lanewise.backend.gpu.run import card

    try:
        return Runner(card().arch, is_gpu=True)
    except NoGpuError as error:
        reason = str(error)
    if request.config.getoption("lanewise_require_gpu"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
