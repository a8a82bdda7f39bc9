"""The parts of the ISA that are not modelled, and why."""

from lanewise.ptx.ir import Function
from lanewise.specs.errors import UnsupportedError

HEAP_FUNCTIONS = ("malloc", "free")
DRIVER_FUNCTIONS = ("vprintf", "__assertfail", *HEAP_FUNCTIONS)  # those that engine/device_calls.py supplies
CONVERTING = "ptxas::cvt"  # no modifier of the ISA's: sim/ptxas/narrow_stores.py adds it

REFUSED: dict[str, list[str]] = {
    "a launch has no textures": ["tex", "tld4", "txq", "istypep"],
    "a launch has no surfaces": ["suld", "sust", "sured", "suq"],
    "ptxas converts the number when a store is narrower than its register and either is floating-point": [
        f"st.{CONVERTING}"
    ],
    "it spans several GPUs": ["multimem", "fabric"],
    "only a figure says which random bits each value gets": [
        f"cvt.{name}x4" for name in ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
    ],
    "no source settles its arithmetic": ["tcgen05.sp", "tcgen05.ws"],
    "sources disagree on which way the rows move": ["tcgen05.shift", "tcgen05.ashift"],
    "sources disagree on where in its byte each element goes": ["tcgen05.b4x16_p64"],
    "it needs sm_103 or later": ["tcgen05.red"],
}


def require_defined(callee: Function) -> None:
    if callee.body is None and callee.name not in DRIVER_FUNCTIONS:
        raise UnsupportedError(
            f"{callee.name} is defined outside this module, and is not one of {', '.join(DRIVER_FUNCTIONS)}"
        )


def reason_refused(opcode: str, modifiers: tuple[str, ...]) -> str | None:
    names = {opcode, *(f"{opcode}.{word}" for word in modifiers)}
    return next((reason for reason, refused in REFUSED.items() if names & set(refused)), None)
