"""The public names of the prover and of copy dispatch."""

from .lang.dispatch import copy_variant
from .lang.dispatch.standalone import prove_copy
from .verify.launches import prove_launch
from .verify.layout_claims import prove_layout
from .verify.proof import Proof

__all__ = ["Proof", "copy_variant", "prove_copy", "prove_launch", "prove_layout"]
