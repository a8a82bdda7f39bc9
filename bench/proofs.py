"""Times dispatch and its proofs with every cache empty, on one core: python bench/proofs.py.

Exits with 1 if the median copy takes 0.2 s or more.
"""

import statistics
import sys
import time

import lanewise as lw
from lanewise.verify.copies import prove as copies
from lanewise.verify.terms import solver

LIMIT = 0.2
A = "(2,8,2,4,2):(2,4L,4,1L,1)"
B = "(2,4,2,2,8):(2,1L,1,4,4L)"
CTA_A = "(2,4,2,8,4,2,4,2):(2@warpid,32,2,4L,8,4,1L,1) + R(2):(1@warpid)"
SWIZZLE = "Swizzle<3,3,3> o "

# A name, the destination, the source, and the other arguments of prove_copy.
CASES = (
    ("16x16 ldmatrix", A, "(16,16):(16,1)", {}),
    ("16x16 ldmatrix.trans, swizzled", B, SWIZZLE + "(16,16):(64,1)", {}),
    ("16x16 stmatrix, swizzled", SWIZZLE + "(16,16):(64,1)", A, {}),
    (
        "16x16 ldmatrix, swizzled, any k and stage",
        A,
        SWIZZLE + "(16,16):(64,1) + 16*k + 8192*s",
        {"assume": "k < 4 and s < 3"},
    ),
    ("16x16 ldmatrix, any pitch and offset", A, "(16,16):(p,1) + 8*k", {"assume": "p % 8 == 0 and p >= 16"}),
    ("128x64 by four warps, swizzled, any stage", CTA_A, SWIZZLE + "(128,64):(64,1) + 8192*s", {"assume": "s < 3"}),
    ("16x16 f32 vector stores", "(16,16):(24,1)", A, {"dtype": "f32"}),
    ("16x16 scalar loads, pitch 17", A, "(16,16):(17,1)", {}),
)


def seconds(destination: str, source: str, options: dict) -> float:
    copies._decided.cache_clear()
    solver._decide.cache_clear()
    started = time.process_time()
    proof = lw.prove_copy(destination, source, **options)
    if not proof:
        sys.exit(f"not proved: {proof}")
    return time.process_time() - started


def main() -> None:
    print(f"{seconds(*CASES[1][1:]):6.3f} s  the first copy, which loads z3")
    times = []
    for name, *case in CASES:
        times.append(statistics.median(seconds(*case) for _ in range(5)))
        print(f"{times[-1]:6.3f} s  {name}")
    print(f"{statistics.median(times):6.3f} s  median; the limit is {LIMIT}")
    sys.exit(statistics.median(times) >= LIMIT)


if __name__ == "__main__":
    main()
