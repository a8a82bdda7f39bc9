"""The errors that every part shares."""


class LanewiseError(Exception):
    """The base of every error that lanewise raises."""


class InputError(LanewiseError, ValueError):
    """A value, a file or a program is malformed, or past a stated limit."""


class InputTypeError(LanewiseError, TypeError):
    """A value is of the wrong type."""


class UnsupportedError(LanewiseError, ValueError):
    """The input is well formed, but lanewise does not model it or the architecture lacks it."""


class SetupError(LanewiseError):
    """The machine is at fault, and not the kernel: it lacks memory, a tool, or a card that works."""


class RunError(LanewiseError, RuntimeError):
    """A run ended early: the kernel is at fault, trapped, or went past a limit."""


def out_of_memory(error: MemoryError) -> SetupError:
    return SetupError(f"out of memory: {error}" if str(error) else "out of memory")
