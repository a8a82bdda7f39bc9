"""Modules: those that nvcc's code registers as a program starts, and those that it loads itself."""

import ctypes
from contextlib import suppress
from pathlib import Path

from lanewise.ptx.link import link
from lanewise.sim.device.host_memory import allocate_on_host
from lanewise.sim.engine.heap import HeapBlock

from ..entry import Call
from ..handles import Handled
from ..images import Image, image_at, image_of
from ..modules import CudaModule
from ..table import ApiError, Needs, Pointer, require, serves, write_wanted


class Shadow(Handled):
    """The host's variable that stands for one of a module."""

    when_unknown = "InvalidSymbol"

    def __init__(self, handle: int, module: CudaModule, name: str) -> None:
        self.handle, self.module, self.name = handle, module, name


class Linker(Handled):
    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []
        self.output = ctypes.create_string_buffer(0)


@serves("__cudaRegisterFatBinary", Needs.NOTHING, is_code=False)
def register_module(call: Call, wrapper: int) -> int:
    return call.process.add(CudaModule(call.process, lambda: image_at(wrapper, call.process.arch))).handle


@serves("__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary", Needs.NOTHING, is_code=False)
def needs_nothing_done(call: Call) -> None:
    pass


@serves("__cudaRegisterFunction", Needs.NOTHING, is_code=False)
def register_function(call: Call, module: CudaModule, stub: int, name: Pointer) -> None:
    function = call.process.handles[stub] = module.function(call.text(name))
    function.stub = stub


@serves("__cudaRegisterVar", Needs.NOTHING, is_code=False)
def register_variable(call: Call, module: CudaModule, shadow: int, unused: int, name: Pointer) -> None:
    call.process.add(Shadow(shadow, module, call.text(name)))


@serves("__cudaRegisterManagedVar", Needs.NOTHING, is_code=False)
def register_managed(
    call: Call, module: CudaModule, pointer: Pointer, unused: int, name: Pointer, is_extern: int, size: int
) -> None:
    """The host's code goes through this pointer, so it needs memory even if the module cannot be read."""
    block = None
    with suppress(ApiError):
        block = module.variable(call.text(name))
    pointer[0] = (block or allocate_on_host(call.process.device.heap, size)).address
    call.process.add(Shadow(pointer[0], module, call.text(name)))


@serves("__cudaInitModule", Needs.NOTHING, is_code=False)
def initialise_module(call: Call) -> bytes:
    return b"\1"


def symbol(call: Call, shadow: int) -> HeapBlock:
    found = call.process.find(shadow, Shadow)
    if not (block := found.module.variable(found.name)):
        raise ApiError("InvalidSymbol")
    return block


@serves("cudaGetSymbolAddress")
def symbol_address(call: Call, address: Pointer, shadow: int) -> None:
    address[0] = symbol(call, shadow).address


@serves("cudaGetSymbolSize")
def symbol_size(call: Call, size: Pointer, shadow: int) -> None:
    size[0] = symbol(call, shadow).array().nbytes


def _load(call: Call, image: Image) -> int:
    module = CudaModule(call.process, lambda: image)
    _ = module.loaded
    return call.process.add(module).handle


def _read(call: Call, path: Pointer) -> Image:
    try:
        return image_of(Path(call.text(path)).read_bytes(), call.process.arch)
    except OSError:
        raise ApiError("FileNotFound") from None


@serves("cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary")
@serves("cuLibraryLoadData cudaLibraryLoadData", Needs.DRIVER)
def load(call: Call, module: Pointer, data: int) -> None:
    require(data)
    module[0] = _load(call, image_at(data, call.process.arch))


@serves("cuModuleLoad")
@serves("cuLibraryLoadFromFile cudaLibraryLoadFromFile", Needs.DRIVER)
def load_file(call: Call, module: Pointer, path: Pointer) -> None:
    module[0] = _load(call, _read(call, path))


@serves("cuModuleUnload cuLibraryUnload cudaLibraryUnload", Needs.DRIVER)
def unload(call: Call, module: CudaModule) -> None:
    module.unload()


@serves("cuLibraryGetModule", Needs.DRIVER)
def library_module(call: Call, module: Pointer, library: CudaModule) -> None:
    module[0] = library.handle


@serves("cuModuleGetFunction cuLibraryGetKernel cudaLibraryGetKernel", Needs.DRIVER)
def function(call: Call, function: Pointer, module: CudaModule, name: Pointer) -> None:
    require(call.text(name) in module.entries, "SymbolNotFound")
    function[0] = module.function(call.text(name)).handle


@serves("cuModuleGetFunctionCount cuLibraryGetKernelCount cudaLibraryGetKernelCount", Needs.DRIVER)
def function_count(call: Call, count: Pointer, module: CudaModule) -> None:
    count[0] = len(module.entries)


@serves("cuModuleEnumerateFunctions cuLibraryEnumerateKernels cudaLibraryEnumerateKernels", Needs.DRIVER)
def functions(call: Call, functions: Pointer, count: int, module: CudaModule) -> None:
    for index, name in enumerate(module.entries[:count]):
        functions[index] = module.function(name).handle


@serves("cuModuleGetGlobal cuLibraryGetGlobal cudaLibraryGetGlobal cuLibraryGetManaged cudaLibraryGetManaged")
def variable(call: Call, address: Pointer | None, size: Pointer | None, module: CudaModule, name: Pointer) -> None:
    if not (block := module.variable(call.text(name))):
        raise ApiError("InvalidValue" if call.text(name) in module.entries else "SymbolNotFound")
    write_wanted((address, block.address), (size, block.array().nbytes))


@serves("cuModuleGetLoadingMode", Needs.DRIVER)
def loading_mode(call: Call, mode: Pointer) -> None:
    mode[0] = call.constant("CU_MODULE_LAZY_LOADING")


# The driver's linker. Its output is PTX, which the calls that load a cubin take too.


@serves("cuLinkCreate")
def create_linker(call: Call, count: int, options: Pointer | None, values: Pointer | None, linker: Pointer) -> None:
    for index in range(count if options and values else 0):
        assert options and values
        if call.named("CUjit_option", options[index]).endswith("LOG_BUFFER") and values[index]:
            ctypes.memset(values[index], 0, 1)
    linker[0] = call.process.add(Linker()).handle


@serves("cuLinkAddData")
def link_data(call: Call, linker: Linker, kind: int, data: int, size: int) -> None:
    require(data)
    _add(linker, image_of(ctypes.string_at(data, size), call.process.arch))


@serves("cuLinkAddFile")
def link_file(call: Call, linker: Linker, kind: int, path: Pointer) -> None:
    if kind != call.constant("CU_JIT_INPUT_LIBRARY"):  # such as cudadevrt: a kernel that calls into it is refused
        _add(linker, _read(call, path))


def _add(linker: Linker, image: Image) -> None:
    require(image.texts, "NoKernelImageForDevice")
    linker.texts += image.texts


@serves("cuLinkComplete")
def complete_link(call: Call, linker: Linker, output: Pointer, size: Pointer | None) -> None:
    require(linker.texts)
    linker.output = ctypes.create_string_buffer(link(linker.texts).encode())
    write_wanted((output, ctypes.addressof(linker.output)), (size, len(linker.output)))


@serves("cuLinkDestroy", Needs.DRIVER)
def destroy_linker(call: Call, linker: Linker) -> None:
    del call.process.handles[linker.handle]
