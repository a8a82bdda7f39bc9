import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.programs.replayed_heap import with_replayed_heap
from lanewise.sim.simulate import run_staged

MODULE = """.version 8.0
.target sm_80
.address_size 64
.extern .func (.param .b64 pointer) malloc (.param .b64 size);
.extern .func free (.param .b64 pointer);
.visible .entry make(.param .u64 out, .param .u64 size) {
    .reg .b64 %at, %n, %p; .reg .b32 %t;
    ld.param.u64 %at, [out]; ld.param.u64 %n, [size]; mov.u32 %t, %tid.x; mad.wide.u32 %at, %t, 8, %at;
    call (%p), malloc, (%n);
    st.u64 [%at], %p; st.u32 [%p+4], %t;
}
.visible .entry drop(.param .u64 all) {
    .reg .b64 %at, %p; .reg .b32 %t;
    ld.param.u64 %at, [all]; mov.u32 %t, %tid.x; mad.wide.u32 %at, %t, 8, %at; ld.u64 %p, [%at];
    call free, (%p);
}"""


@pytest.fixture
def module():
    return lw.Device().load(MODULE)


def test_an_allocation_lasts_until_it_is_freed_once(module):
    pointers = module.device.array(np.zeros(3, np.uint64))
    module.run("make", 1, 3, [pointers, 8])
    assert len(set(pointers)) == 3
    module.run("drop", 1, 3, [pointers])
    with pytest.raises(lw.LanewiseError, match="has been freed already"):
        module.run("drop", 1, 3, [pointers])


def test_only_what_malloc_gave_can_be_freed(module):
    device = module.device
    with pytest.raises(lw.LanewiseError, match="malloc did not return"):
        module.run("drop", 1, 1, [device.array(np.uint64([device.address(device.array(np.ones(1)))]))])


@pytest.mark.parametrize(("size", "where"), [(7, "outside the 7 bytes of malloc_"), (9 << 20, "address 0x4")])
def test_each_allocation_has_its_own_bounds_and_the_heap_a_limit(size, where):
    report = lw.check(lw.Launch(lw.load_ptx(MODULE, "make"), 1, 2, [np.zeros(2, np.uint64), size]))
    assert where in report.findings[0].message


def test_for_a_comparison_malloc_gives_each_thread_what_it_got(module):
    pointers = module.device.array(np.zeros(40, np.uint64))
    call = module._call("make", 1, 40, [pointers, 8], cooperative=False)
    machine, _ = run_staged(call.plan())
    replayed = with_replayed_heap(call.value(machine.grid), machine.grid).copy()
    machine.grid.commit()
    lw.simulate(replayed)
    assert np.array_equal(replayed.buffers["out"], pointers) and replayed.buffers["new_malloc_39"][4] == 39
