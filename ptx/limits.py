"""What lanewise refuses to read, so that careless or hostile input fails fast."""

from lanewise.specs.architectures import ARCHITECTURES

MAX_PTX_BYTES = 64 << 20
MAX_NESTING = 64  # of scopes, of brackets in an operand, and of inlined calls in a location
MAX_REGISTERS = 1 << 18  # used by one function
MAX_VARIABLE_BYTES = 1 << 30
MAX_INITIALISER_ELEMENTS = 1 << 24  # in one module
MAX_PARAMETER_BYTES = 32764  # CUDA's own limit
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_CLUSTER_CTAS = 16
PORTABLE_CLUSTER_CTAS = 8  # a kernel must ask for more
MAX_SHARED_BYTES = max(arch.shared_bytes for arch in ARCHITECTURES.values())
MAX_SCRATCH_BYTES = 4 << 30
MAX_UNPACKED_BYTES = 4 << 30  # of one launch file
MAX_DESCRIPTION_BYTES = 16 << 20  # of launch.json
