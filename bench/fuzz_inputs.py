"""Fuzzes a reader of users' input with atheris, guided by coverage.

    python bench/fuzz_inputs.py {ptx,layout,launch} -runs=1000000

Further options go to libFuzzer. An input that fails is saved as crash-* in the current folder.
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(include=["lanewise"]):
    from support.fuzzing import TARGETS


def main(name: str, *options: str) -> None:
    target = TARGETS[name]

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        generator = random.Random(seed)
        mutated = atheris.Mutate(data, most) if generator.random() < 0.2 else target.mutate(data, generator)
        return mutated[:most]

    def check(data: bytes) -> None:
        target.check(data)

    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(target.seeds()):
            Path(folder, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], "-max_len=8192", "-timeout=30", *options, folder], check, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
