"""The last error, and the names of errors."""

from ..entry import Call
from ..table import Needs, Pointer, serves

_UNKNOWN = "unrecognized error code"


@serves("cudaGetLastError cudaPeekAtLastError", Needs.NOTHING, is_code=False)
def last_error(call: Call) -> int:
    thread = call.process.thread
    code = thread.last_error
    thread.last_error *= call.name == "cudaPeekAtLastError"
    return code


@serves("cudaGetErrorName cudaGetErrorString", Needs.NOTHING, is_code=False)
def runtime_text(call: Call, code: int) -> Pointer:
    name = call.ffi.typeof("cudaError_t").elements.get(code, _UNKNOWN)
    return call.lasting(_text(call, code, name))


@serves("cuGetErrorName cuGetErrorString", Needs.NOTHING)
def driver_text(call: Call, code: int, text: Pointer) -> None:
    text[0] = call.ffi.NULL
    text[0] = call.lasting(_text(call, code, call.named("CUresult", code)))


def _text(call: Call, code: int, name: str) -> str:
    return name if call.name.endswith("Name") else call.release.error_texts.get(str(code), name)
