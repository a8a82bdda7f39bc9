"""Recorded kernels with a few tokens changed: whatever they then do, only a LanewiseError comes out."""

import contextlib
import os
import random
import re

import pytest

import lanewise as lw
from support.paths import RECORDINGS

CASES = sorted(path for topic in ("engine", "twins/fixed") for path in (RECORDINGS / topic).glob("*.zip"))
COUNT = int(os.environ.get("LANEWISE_MUTANTS", 200))
NUMBERS = ["0", "1", "3", "-1", "33", "255", "4096", "0x7fffffff", "0xffffffff", "0x8000000000000000", "-99999999999"]
KINDS = [r"(?<![\w%.$:])-?\d\w*", r"%[a-z]+\d+", r"\.[a-z][\w:]*", r"\[[^\]]*\]", r"(?<=[;\n])[^;\n{}]*;"]


def mutated(text, rng):
    start = text.index("{", text.index(".entry"))
    for _ in range(rng.randint(1, 2)):
        kind = rng.choice([kind for kind in KINDS if re.search(kind, text[start:])])
        found = list(re.finditer(kind, text[start:]))
        victim = rng.choice(found)
        word = rng.choice(NUMBERS) if kind == KINDS[0] else rng.choice([rng.choice(found)[0], rng.choice(found)[0], ""])
        text = text[: start + victim.start()] + word + text[start + victim.end() :]
    return text


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_mutated_kernel_runs_or_is_refused(seed):
    rng = random.Random(seed)
    launch = lw.Launch.load(rng.choice(CASES))
    with contextlib.suppress(lw.LanewiseError):
        launch.kernel = lw.load_ptx(mutated(launch.kernel.ptx, rng))
        report = lw.check(launch, max_instructions=3000)
        lw.simulate(launch, max_instructions=3000)
        assert report.complete, "check stopped where simulate did not"
