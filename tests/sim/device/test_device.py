import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from support.devices import MODULE, calls, linked_list, words
from support.ptx_text import module_text, over_array


@pytest.fixture
def device():
    return lw.Device()


def test_pointers_in_memory_lead_to_their_allocations(device):
    out = words(device, 0)
    device.load(MODULE).run("walk", 1, 1, [linked_list(device, *range(1, 8))[0], out])
    assert out[0] == 1234567


def test_a_pointer_to_freed_memory_is_a_fault_that_changes_nothing(device):
    nodes, out = linked_list(device, 1, 2), words(device, 9)
    device.free(nodes[1])
    words(device, 0, 0, 0, 0)
    with pytest.raises(lw.LanewiseError, match="freed"):
        device.load(MODULE).run("walk", 1, 1, [nodes[0], out])
    assert out[0] == 9


def test_variables_last_and_belong_to_their_module(device):
    first, second, out = device.load(MODULE), device.load(MODULE), words(device, 0)
    first.variable("factor")[...] = 10
    for expected in (50, 60):
        first.run("count", 1, 1, [out])
        assert out[0] == expected
    assert (first.variable("calls"), second.variable("calls")) == (7, 5)


def test_a_constant_that_nothing_set_is_named():
    kernel, out = lw.load_ptx(MODULE, "count"), np.ones(1, np.uint32)
    assert lw.simulate(lw.Launch(kernel, 1, 1, [out])).unset == ("factor",)
    run = lw.simulate(lw.Launch(kernel, 1, 1, [out], variables={"factor": np.array([2], np.uint32)}))
    assert (run.unset, out[0]) == ((), 10)


def test_a_constant_that_nothing_set_is_named_on_a_device(device):
    module, out = device.load(MODULE), words(device, 0)
    assert module.run("count", 1, 1, [out]).unset == ("factor",)
    module.variable("factor")[...] = 0
    assert module.run("count", 1, 1, [out]).unset == ()


def test_addresses_that_one_kernel_stores_serve_another(device):
    module, table, x = device.load(MODULE), device.array(np.zeros(2, np.uint64)), words(device, 1, 21)
    module.run("keep", 1, 1, [table, x])
    assert list(table) == [module.address("twice"), device.address(x[1:])]
    module.run("apply", 1, 1, [device.address(table)])
    assert list(x) == [1, 42]


def test_a_tensor_map_may_lie_in_global_memory(device):
    *_, (module, entry, args) = calls(device)
    module.run(entry, 1, 1, args)
    assert args[1][0] == 3 * 16 + 9


def test_a_saved_launch_does_what_it_did_on_the_device(device, tmp_path):
    for module, entry, args in calls(device):
        launch = module.launch(entry, 1, 1, args)
        launch.save(tmp_path / "launch.zip")
        saved = lw.Launch.load(tmp_path / "launch.zip")
        assert lw.check(saved).clean
        lw.simulate(saved)
        module.run(entry, 1, 1, args)
        assert saved.buffers.keys() == launch.buffers.keys()
        for name, array in launch.buffers.items():
            if (entry, name) != ("keep", "table"):  # where x is, which this launch does not depend on
                lw.assert_same_bits(saved.buffers[name], array)


def test_a_launch_that_fits_version_1_is_saved_as_that(device, tmp_path):
    def version(launch):
        launch.save(tmp_path / "launch.zip")
        return json.loads(zipfile.ZipFile(tmp_path / "launch.zip").read("launch.json"))["version"]

    module, out = device.load(MODULE.replace(".const", ".global")), words(device, 0)
    assert version(module.launch("walk", 1, 1, [linked_list(device, 1)[0], out])) == 1
    assert version(module.launch("walk", 1, 1, [linked_list(device, 1, 2)[0], out])) == 2
    assert version(module.launch("count", 1, 1, [out])) == 2


def test_an_overrun_through_a_stored_pointer_is_found_and_never_proved(device):
    short = words(device, 0, 0)
    head = device.array(np.array([device.address(short), 1], np.uint64))
    launch = device.load(MODULE).launch("walk", 1, 1, [head, words(device, 0)])
    assert [finding.kind for finding in lw.check(launch).findings] == ["out-of-bounds"]
    assert lw.prove_launch(launch).verdict != "proved"


def test_a_launch_from_a_device_can_be_proved(device):
    module = device.load(over_array("st.global.u32 [%at], %i;"))
    x = device.array(np.zeros(64, np.uint32))
    assert [lw.prove_launch(module.launch(None, ctas, 32, [x])).verdict for ctas in (2, 3)] == ["proved", "refuted"]


def test_a_cooperative_launch_has_a_workspace(device):
    body = """.reg .b32 %r<3>; .reg .b64 %w; .reg .pred %p;
    mov.u32 %r1, %envreg1; mov.u32 %r2, %envreg2; mov.b64 %w, {%r2, %r1};
    setp.eq.u64 %p, %w, 0; @%p trap;
    red.release.gpu.add.u32 [%w+4], 1;
    wait: ld.acquire.gpu.u32 %r0, [%w+4]; setp.ne.u32 %p, %r0, 4; @%p bra wait;"""
    module = device.load(module_text(body))
    for _ in range(2):
        module.run(None, 4, 1, cooperative=True)
    with pytest.raises(lw.LanewiseError, match="cooperative"):
        module.run(None, 4, 1)
    with pytest.raises(lw.LanewiseError, match="at once"):
        module.run(None, 100_000, 1, cooperative=True)


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda device, module: module.run("count", 1, 1, [np.zeros(1, np.uint32)]), "not in this device"),
        (lambda device, module: module.run("count", 1, 1, [words(lw.Device(), 0)]), "not in this device"),
        (lambda device, module: module.variable("cals"), "no one variable 'cals'"),
        (lambda device, module: module.address("walk"), "not of 'walk'"),
        (lambda device, module: device.address(3), "not a int"),
        (lambda device, module: device.free(3), "not a int"),
        (lambda device, module: device.free(module.variable("calls")), "cannot be freed"),
        (lambda device, module: device.free(words(device, 1, 2)[1:]), "inside its allocation"),
    ],
)
def test_wrong_uses_are_named(device, use, complaint):
    with pytest.raises(lw.LanewiseError, match=complaint):
        use(device, device.load(MODULE))


def test_a_view_is_held_to_its_elements_and_an_address_to_its_allocation(device):
    module, x = device.load(over_array("st.global.u32 [%at+-4], %i;")), device.array(np.zeros(64, np.uint32))
    assert [f.kind for f in lw.check(module.launch(None, 1, 32, [x[8:40]])).findings] == ["out-of-bounds"]
    launch = module.launch(None, 1, 32, [device.address(x[8:])])
    assert lw.check(launch).clean
    lw.simulate(launch)
    assert list(x[7:39]) == list(range(32))


def test_the_launches_of_threads_take_turns(device):
    module, out = device.load(MODULE), words(device, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: module.run("count", 1, 1, [out]), range(200)))
    assert module.variable("calls") == 205
