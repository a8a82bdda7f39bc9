from hypothesis import given, settings, strategies as st

from lanewise.ptx import flow

GRAPHS = st.integers(1, 12).flatmap(
    lambda n: st.lists(st.lists(st.integers(0, n - 1), max_size=3), min_size=n, max_size=n)
)


def walk(items, heads=()):
    for item in items:
        yield from walk(item.body, (*heads, item.head)) if isinstance(item, flow.Loop) else [(item, heads)]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(GRAPHS)
def test_every_edge_goes_forwards_or_to_the_head_of_an_enclosing_loop(successors):
    order = list(walk(flow.nest(successors)))
    place = {block: i for i, (block, _) in enumerate(order)}
    assert len(place) == len(order) and order[0][0] == 0
    for block, heads in order:
        assert all(place[after] > place[block] or after in heads for after in successors[block])
