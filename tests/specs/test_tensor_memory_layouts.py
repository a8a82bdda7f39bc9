"""Every layout of tensor memory is one-to-one, and stays inside it."""

import pytest

import lanewise as lw
from lanewise.specs import tensor_memory as spec


def layouts():
    for shape in spec.MOVE_SHAPES:
        for repeats in (1, 2, 32):
            yield spec.move_fragment(shape, repeats).layout
    for shape in spec.COPY_SHAPES:
        yield spec.copy_layout(shape)[0]
    for ctas, m in spec.PATHS:
        yield from (spec.data_path(ctas, m, n).d_layout for n in (16, 48, 256))
        yield spec.data_path(ctas, m, 16).a_layout
    yield from map(spec.scale_layout, (8, 128, 256))


@pytest.mark.parametrize("layout", dict.fromkeys(layouts()), ids=str)
def test_it_is_proved_one_to_one(layout):
    assert lw.prove_layout(layout, one_to_one=True, within=spec.COLUMNS)
    assert len(layout.table()) <= spec.LANES


@pytest.mark.parametrize("shape", spec.MOVE_SHAPES)
def test_a_move_fills_every_register_of_every_lane(shape):
    table = spec.move_fragment(shape, 4).table
    assert len(table) == 32 and (table >= 0).all()
