"""Times launches on a GPU, on torch's tensors and beside torch's own calls."""

import contextlib
import ctypes
import statistics

ROUNDS, CALLS = 9, 20


def checked(status, *results):
    if status:
        raise SystemExit(f"the CUDA driver answered {status!r}")
    return results[0] if results else None


def torch_with_cuda(folder):
    with contextlib.suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            return torch
    raise SystemExit(f"compiled into {folder}; timing needs torch with CUDA")


def launcher(launch, tensors):
    """A call that starts the launch, with the tensor of each buffer's name in place of that buffer."""
    from cuda.bindings import driver

    from lanewise.backend.gpu.driver import Driver
    from lanewise.backend.gpu.run import cubin_for
    from lanewise.backend.gpu.tensor_maps import map_arguments
    from lanewise.ptx.launches.memory_image import allocations, pack_parameters
    from lanewise.sim.engine.tensor_maps import encode

    card, kernel, memory = Driver(), launch.kernel, allocations(launch)
    module = checked(*driver.cuModuleLoadData(cubin_for(launch, card.card())))
    function = checked(*driver.cuModuleGetFunction(module, kernel.name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(*driver.cuFuncSetAttribute(function, limit, launch.shared_bytes))
    addresses = [tensors[allocation.name].data_ptr() for allocation in memory]
    packed = pack_parameters(launch, memory, addresses, lambda *given: card.encode(map_arguments(encode(*given))))
    values = ctypes.create_string_buffer(packed)
    offsets = kernel.parameter_offsets

    def start():
        pointers = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(values) + offset for offset in offsets))
        shape = *launch.grid, *launch.block, launch.shared_bytes
        checked(*driver.cuLaunchKernel(function, *shape, 0, ctypes.addressof(pointers), 0))

    return start


def median_milliseconds(calls):
    """For each of some named calls, over interleaved rounds."""
    import torch

    def milliseconds(call):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / CALLS

    rounds = [{name: milliseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}
