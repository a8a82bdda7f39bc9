"""Compiled functions as other compiled functions see them. Importing this loads numba.

numba would optimise each callee, give it wrappers for Python and C, make machine code of it and cache that, once for
every constant that it is passed. Its callers use none of this: they link its LLVM code, and optimise it again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate


class _Unoptimised(codegen.JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is only ever linked into another library."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def callee_type(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """The numba type of a function that is called with positional arguments, and not by itself."""
    target, flags = cpu_target.target_context, compiler.Flags()
    cpu_target.options.parse_as_flags(flags, options | {"nopython": True})
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True

    @functools.cache
    def code_for(arguments: tuple[Any, ...]) -> Any:
        library = _Unoptimised(target.codegen(), function.__qualname__)
        return compiler.compile_extra(cpu_target.typing_context, target, function, arguments, None, flags, {}, library)

    class Call(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return code_for(tuple(map(types.unliteral, arguments))).signature

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = code_for(signature.args)
        context.add_linking_libs([code.library])
        return context.call_internal(builder, code.fndesc, signature, arguments)

    target.insert_func_defn([(lower, function, (types.VarArg(types.Any),))])
    return types.Function(Call)
