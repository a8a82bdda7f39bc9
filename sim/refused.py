"""The parts of the ISA that are not modelled, and why."""

_VIDEO_SIMD = [f"v{name}{n}" for name in ("add", "sub", "avrg", "absdiff", "min", "max", "set") for n in (2, 4)]

REFUSED: dict[str, list[str]] = {
    "a launch has no textures": ["tex", "tld4", "txq", "istypep"],
    "a launch has no surfaces": ["suld", "sust", "sured", "suq"],
    "it is a video SIMD instruction": _VIDEO_SIMD,
    "it spans several GPUs": ["multimem", "fabric"],
    "it needs sm_100 or later": ["tcgen05", "clusterlaunchcontrol", "st.bulk"],
}


def reason_refused(opcode: str, modifiers: tuple[str, ...]) -> str | None:
    names = {opcode, *(f"{opcode}.{word}" for word in modifiers)}
    return next((reason for reason, refused in REFUSED.items() if names & set(refused)), None)
