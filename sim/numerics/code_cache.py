"""numba's cache of machine code, made safe to damage. Importing this loads numba."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from typing import Any

from numba.core import caching, serialize, sigutils
from numba.core.runtime import rtsys


class _Checksummed(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """A changed byte of machine code would crash the process, or change its results."""

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"checked-{super().get_filename_base(fullname, abiflags)}"

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, context: Any, payload: tuple[bytes, bytes]) -> Any:
        digest, data = payload
        return super().rebuild(context, pickle.loads(data)) if hashlib.sha256(data).digest() == digest else None


class CodeCache(caching.FunctionCache):  # type: ignore[misc]
    """What cannot be read is compiled again, and what cannot be written is not kept."""

    _impl_class = _Checksummed

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        """The module's integers are built into the code, and may come from a file that has changed while it has not."""
        numbers = sorted(
            (name, int(value)) for name, value in self._py_func.__globals__.items() if isinstance(value, int)
        )
        return *super()._index_key(signature, codegen), tuple(numbers)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # numba's own method first loads all that compiling needs, which takes a third of a second.
            rtsys.initialize(context)
            found = self._load_overload(signature, context)
        except Exception:  # unpickling damaged bytes can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # a damaged index would stop every save too
            return None
        # An index and its numbered files may come from different runs.
        wanted, _ = sigutils.normalize_signature(signature)
        return found if found and tuple(found.signature.args) == tuple(wanted) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)
