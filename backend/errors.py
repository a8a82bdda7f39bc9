"""What can go wrong outside lanewise."""

from lanewise.specs.errors import InputError, LanewiseError


class GpuError(LanewiseError):
    """The driver refused a launch, or the kernel faulted, wrote astray or ran out of time."""


class NoGpuError(GpuError):
    """This machine cannot run kernels: it lacks cuda-python, the driver or a card."""


class MissingToolError(LanewiseError):
    """ptxas, NVRTC or Triton is not installed."""


class CompileError(InputError):
    """A compiler or the assembler refused a program."""
