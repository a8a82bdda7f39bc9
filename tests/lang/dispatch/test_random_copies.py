"""Random layouts, swizzles, offsets and scopes. Set LANEWISE_EXAMPLES=5000 for the long run."""

import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np

import lanewise as lw
from lanewise.lang import dispatch
from lanewise.ptx.ir import Address, Immediate
from lanewise.verify.copies.addresses import address_fault, misplaced
from lanewise.verify.copies.deliveries import Counterexample, deliveries
from lanewise.verify.copies.follow import follow
from lanewise.verify.copies.prove import prove_copy
from lanewise.verify.errors import Unfollowable
from lanewise.verify.terms.solver import find
from support.copies import Recorder, random_copy

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", "60"))


def mutant(rng, code):
    """The code with one constant changed a little."""
    constants = [
        (i, j)
        for i, instruction in enumerate(code)
        for j, operand in enumerate(instruction.operands)
        if isinstance(operand, Address) or (isinstance(operand, Immediate) and instruction.opcode not in ("cp", "prmt"))
    ]
    i, j = rng.choice(constants)
    operand, flip = code[i].operands[j], 1 << rng.randrange(8)
    changed = (
        Immediate(operand.value ^ flip)
        if isinstance(operand, Immediate)
        else replace(operand, offset=operand.offset + flip)
    )
    operands = (*code[i].operands[:j], changed, *code[i].operands[j + 1 :])
    return (*code[:i], replace(code[i], operands=operands), *code[i + 1 :])


def simulates_rightly(copy, code):
    arguments = (copy.destination, copy.source, copy.scope, copy.arch, copy.block)
    copy.target = Recorder()
    dispatch._install(copy.target, code, dispatch.Request(*arguments).call()[1])
    launch, expected = copy.launch()
    try:
        lw.simulate(launch, copy.arch, workers=1)
    except lw.LanewiseError:
        return False
    return all(np.array_equal(launch.buffers[space], contents) for space, contents in expected.items())


def z3_and_enumeration(claim, code):
    """Whether each finds the addresses right. With no run-time values, one evaluation lists every case."""
    moved = deliveries(claim, follow(claim, code))
    by_z3 = find(misplaced(claim, moved.touched())[0]) is None
    try:
        for group in range(claim.group.high + 1):
            address_fault(claim, moved, {claim.group: group})
    except Counterexample:
        return by_z3, False
    return by_z3, True


def test_whatever_dispatch_emits_moves_every_element_and_verdicts_match_enumeration():
    seen = Counter()
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        copy = random_copy(rng)
        attempt = copy.run()
        seen[attempt.variant.rpartition("_")[2]] += 1

        claim, code = attempt.result.claim, mutant(rng, attempt.code)
        proof = prove_copy(claim, code).proof
        seen[f"mutant {proof.verdict}"] += 1
        if proof:
            assert simulates_rightly(copy, code), seed
        if not claim.parameters:
            if proof.verdict == "refuted" and copy.block[0] * copy.block[1] == copy.threads:
                # A second store to one place breaks the claim, and may show in no result.
                assert "store" in proof.detail or not simulates_rightly(copy, code), (seed, proof)
            try:
                by_z3, by_enumeration = z3_and_enumeration(claim, code)
            except (Counterexample, Unfollowable):
                continue
            assert by_z3 == by_enumeration, seed
            seen["z3 against enumeration"] += 1
    print(dict(seen))
    assert {"ldmatrix", "stmatrix", "vector", "scalar", "mutant refuted", "z3 against enumeration"} <= set(seen)
