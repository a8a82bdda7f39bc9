"""Lets forked processes use their parent's worker, on a card whose compute mode allows only one process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from lanewise.backend.errors import CardError
from lanewise.specs.errors import LanewiseError

from .driver import Card
from .worker import Worker


class Borrowed:
    """Stands for the parent's worker."""

    def __init__(self, connection: Connection[Any, Any]) -> None:
        self._connection = connection

    def call(self, method: str, *arguments: Any, seconds: float = 0) -> Any:
        self._connection.send((method, arguments, seconds))
        if isinstance(result := self._connection.recv(), LanewiseError):
            raise result
        return result


class Relay:
    """Serves one connection at a time, and each is a turn at the card. `turn` gives this process one."""

    def __init__(self, card: Card, turn: Callable[[], AbstractContextManager[Worker]]) -> None:
        self.card, self._owner, self._turn = card, os.getpid(), turn
        self._listener = Listener(family="AF_UNIX", backlog=128)  # in a folder that only this user can enter
        threading.Thread(target=self._serve, name="lanewise relay", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        return self._owner != os.getpid()

    @contextmanager
    def borrow(self) -> Iterator[Borrowed]:
        try:
            with Client(self._listener.address) as connection:
                yield Borrowed(connection)
        except (EOFError, OSError):
            raise CardError("the parent process, which held the GPU for this one, has ended") from None

    def _serve(self) -> None:
        while True:
            with self._listener.accept() as connection, contextlib.suppress(EOFError, OSError):
                request = connection.recv()
                try:
                    with self._turn() as worker:
                        while True:
                            method, arguments, seconds = request
                            connection.send(worker.call(method, *arguments, seconds=seconds))
                            request = connection.recv()
                except LanewiseError as error:
                    connection.send(error)
