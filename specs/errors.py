"""The errors that every part shares."""


class LanewiseError(Exception):
    """The base of every error that lanewise raises."""


class InputError(LanewiseError, ValueError):
    """A value, a file or a program is malformed, or past a stated limit."""


class InputTypeError(LanewiseError, TypeError):
    """A value is of the wrong type."""


class UnsupportedError(LanewiseError, ValueError):
    """The input is well formed, but lanewise does not model it or the architecture lacks it."""


class RunError(LanewiseError, RuntimeError):
    """A run ended early: the kernel is at fault, trapped, or went past a limit."""
