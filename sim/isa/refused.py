"""The parts of the ISA that are not modelled, and why."""

CONVERTING = "ptxas::cvt"  # no modifier of the ISA's: sim/ptxas/narrow_stores.py adds it

REFUSED: dict[str, list[str]] = {
    "a launch has no textures": ["tex", "tld4", "txq", "istypep"],
    "a launch has no surfaces": ["suld", "sust", "sured", "suq"],
    "ptxas converts the number when a store is narrower than its register and either is floating-point": [
        f"st.{CONVERTING}"
    ],
    "it spans several GPUs": ["multimem", "fabric"],
    "it needs sm_100 or later": ["tcgen05", "clusterlaunchcontrol", "st.bulk"],
}


def reason_refused(opcode: str, modifiers: tuple[str, ...]) -> str | None:
    names = {opcode, *(f"{opcode}.{word}" for word in modifiers)}
    return next((reason for reason, refused in REFUSED.items() if names & set(refused)), None)
