"""The parts of the ISA that are not modelled, and why."""

REFUSED: dict[str, list[str]] = {
    "a launch has no textures": ["tex", "tld4", "txq", "istypep"],
    "a launch has no surfaces": ["suld", "sust", "sured", "suq"],
    "it needs a tensor map in im2col mode, and a launch has tiled ones": ["cp.im2col", "cp.im2col_no_offs"],
    "it spans several GPUs": ["multimem", "fabric"],
    "it needs sm_100 or later": ["tcgen05", "clusterlaunchcontrol", "st.bulk"],
}


def reason_refused(opcode: str, modifiers: tuple[str, ...]) -> str | None:
    names = {opcode, *(f"{opcode}.{word}" for word in modifiers)}
    return next((reason for reason, refused in REFUSED.items() if names & set(refused)), None)
