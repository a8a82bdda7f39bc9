"""The errors of tile kernels."""

from lanewise.specs.errors import InputTypeError, UnsupportedError


class TileTypeError(InputTypeError):
    """An operation does not take these types or shapes."""


class TileUnsupportedFeatureError(UnsupportedError):
    """The architecture, or the language, lacks something that the kernel uses."""
