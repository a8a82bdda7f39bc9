"""How each rule of the model is known."""

from enum import StrEnum


class Evidence(StrEnum):
    MEASURED = "measured"  # held to a recording that this project made
    PUBLISHED = "published"  # defined by the PTX ISA, or held to other people's measurements
    INFERRED = "inferred"  # carried over from another architecture or form
