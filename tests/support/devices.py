"""A module that needs a device, and launches of it that hold every kind of address."""

import numpy as np

import lanewise as lw

MODULE = """
.version 8.3
.target sm_90
.address_size 64
.global .u32 calls = 5;
.global .u64 calls_at = generic(calls);
.const .u32 factor;

.func (.reg .u32 y) twice(.reg .u32 x) { add.u32 y, x, x; ret; }

// A node is the next one's address and a value.
.visible .entry walk(.param .u64 head, .param .u64 out) {
    .reg .b64 %node, %out; .reg .b32 %sum, %v; .reg .pred %p;
    ld.param.u64 %node, [head]; ld.param.u64 %out, [out]; mov.u32 %sum, 0;
next:
    ld.u32 %v, [%node+8]; mad.lo.u32 %sum, %sum, 10, %v;
    ld.u64 %node, [%node];
    setp.ne.u64 %p, %node, 0; @%p bra next;
    st.u32 [%out], %sum;
}
.visible .entry count(.param .u64 out) {
    .reg .b64 %at, %out; .reg .b32 %n, %f;
    ld.param.u64 %out, [out]; ld.global.u64 %at, [calls_at];
    atom.add.u32 %n, [%at], 1; ld.const.u32 %f, [factor]; mul.lo.u32 %n, %n, %f;
    st.u32 [%out], %n;
}
.visible .entry keep(.param .u64 table, .param .u64 x) {
    .reg .b64 %table, %x, %f;
    ld.param.u64 %table, [table]; ld.param.u64 %x, [x]; mov.u64 %f, twice;
    st.u64 [%table], %f; add.u64 %x, %x, 4; st.u64 [%table+8], %x;
}
.visible .entry apply(.param .u64 table) {
    .reg .b64 %table, %x, %f; .reg .b32 %v;
    ld.param.u64 %table, [table]; ld.u64 %f, [%table]; ld.u64 %x, [%table+8]; ld.u32 %v, [%x];
    like: .callprototype (.reg .u32 _) _ (.reg .u32 _);
    call (%v), %f, (%v), like;
    st.u32 [%x], %v;
}
.visible .entry fetch(.param .u64 map, .param .u64 out) {
    .shared .align 128 .b8 tile[128]; .shared .align 8 .b64 full;
    .reg .b64 %map, %out; .reg .b32 %v; .reg .pred %p;
    ld.param.u64 %map, [map]; ld.param.u64 %out, [out];
    mbarrier.init.shared.b64 [full], 1; fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [full], 128;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%map, {8, 2}], [full];
wait:
    mbarrier.try_wait.parity.shared.b64 %p, [full], 0; @!%p bra wait;
    ld.shared.u32 %v, [tile+36]; st.u32 [%out], %v;
}
"""


def words(device, *values):
    return device.array(np.array(values, np.uint32))


def linked_list(device, *values):
    nodes = []
    for value in reversed(values):
        nodes.insert(0, device.array(np.array([device.address(nodes[0]) if nodes else 0, value], np.uint64)))
    return nodes


def calls(device):
    """Yields a module, an entry and its arguments. Each needs the ones before it to have run."""
    module = device.load(MODULE)
    module.variable("factor")[...] = 3
    table, grid = device.array(np.zeros(2, np.uint64)), device.array(np.arange(128, dtype=np.uint32).reshape(8, 16))
    yield module, "walk", [linked_list(device, 1, 2, 3)[0], words(device, 0)]
    yield module, "count", [words(device, 0)]
    yield module, "count", [words(device, 0)]
    yield module, "keep", [table, words(device, 1, 21)]
    yield module, "apply", [table]
    yield module, "fetch", [device.tensor_map(lw.TensorMap(grid, (4, 8))), words(device, 0)]
