"""What can go wrong outside lanewise."""

from lanewise.specs.errors import InputError, LanewiseError, SetupError


class GpuError(LanewiseError):
    """The driver refused a launch, or the kernel faulted, wrote astray or ran out of time."""


class CardError(GpuError, SetupError):
    """The card or its driver cannot do its part, whatever the kernel."""


class NoGpuError(CardError):
    """This machine cannot run kernels: it lacks cuda-python, the driver or a card."""


class MissingToolError(SetupError):
    """ptxas, NVRTC or Triton is not installed, or not in a release that will do."""


class CompileError(InputError):
    """A compiler or the assembler refused a program."""
