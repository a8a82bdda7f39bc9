"""A process that holds the GPU for the caller, so that a kernel that faults or never ends can be ended with it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from lanewise.backend.compilers.toolkits import real_environment
from lanewise.backend.errors import CardError, GpuError
from lanewise.sim.workers.pool import serve_parent

from .driver import Card, Driver

_PATIENCE = 120  # seconds for the driver's own work, beyond a kernel's time limit


class Worker:
    """A `Driver` in another process. The first error ends it."""

    def __init__(self, prints: bool = True) -> None:
        self._owner = os.getpid()
        self._connection, theirs = Pipe()
        # Not multiprocessing: it would fork the caller's CUDA state, or run the caller's script again.
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(self._owner)]
        environment = {**real_environment(), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=None if prints else subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
            )
        self.card: Card = self.call("card")

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and not self._connection.closed and self._process.poll() is None

    def call(self, method: str, *arguments: Any, seconds: float = 0) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(seconds + _PATIENCE):
                raise CardError(f"the driver did not answer in {seconds + _PATIENCE:g} s")
            result = self._connection.recv()
            if isinstance(result, GpuError):
                raise result
        except (EOFError, OSError):
            self.close()
            raise CardError(f"the process that holds the GPU died, with status {self._process.returncode}") from None
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        self._connection.close()
        if self._owner == os.getpid():
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_PATIENCE)


def _serve(connection: Connection) -> None:
    driver = None
    while True:
        method, arguments = connection.recv()
        try:
            driver = driver or Driver()
            result = getattr(driver, method)(*arguments)
        except Exception as error:
            connection.send(error if isinstance(error, GpuError) else CardError(f"{method} failed: {error!r}"))
            return
        connection.send(result)


if __name__ == "__main__":
    serve_parent(int(sys.argv[2]))
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)  # a normal exit would wait for a kernel that is still running
