"""Reads the calls, structures and constants of one release of CUDA from its headers."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import cffi
from pycparser import CParser, c_ast, c_generator

# The first two make the headers declare every version of each call. The runtime's own calls, by which nvcc's code
# registers and launches kernels, are declared only for C++, in crt/host_runtime.h and crt/device_functions.h.
PRELUDE = """
#define __CUDA_API_VERSION_INTERNAL
#define __CUDART_API_VERSION_INTERNAL
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
void *__cudaRegisterFatBinary(void *wrapper);
void __cudaRegisterFatBinaryEnd(void *binary);
void __cudaUnregisterFatBinary(void *binary);
char __cudaInitModule(void *binary);
void __cudaRegisterFunction(void *binary, void *stub, const char *name);
void __cudaRegisterVar(void *binary, void *shadow, void *unused, const char *name);
void __cudaRegisterManagedVar(void *binary, void **pointer, void *unused, const char *name, int ext, size_t size);
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream);
unsigned __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream);
cudaError_t __cudaGetKernel(void **kernel, void *stub);
cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t stream);
cudaError_t __cudaLaunchKernel_ptsz(void *kernel, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t s);
cudaError_t cudaProfilerStart(void);
cudaError_t cudaProfilerStop(void);
CUresult cuProfilerStart(void);
CUresult cuProfilerStop(void);
"""
_NUMBER = re.compile(r"^#define ((?:CU|cuda)\w+) [(\s]*(?:\(\w+\s*\*?\))?(0x[0-9a-fA-F]+|\d+)[uU]?\)*\s*$", re.M)
_KNOWN_TO_CFFI = "".join(f"typedef int {name};" for name in ("size_t", "uint32_t", "uint64_t", "int32_t", "int64_t"))


@dataclass(frozen=True)
class Prototype:
    name: str
    result: str
    parameters: str
    arguments: str


@dataclass(frozen=True)
class Declarations:
    prototypes: list[Prototype]
    ffi: cffi.FFI  # has the type of each call, as NAME_t


def read_declarations(preprocessed: str, include: Path) -> Declarations:
    """From `cc -E -dD` of the prelude. For Python, handles and untyped pointers are integers."""
    pieces = re.split(r'^# \d+ "(.*)".*\n', preprocessed, flags=re.M)
    own = "".join(
        text
        for file, text in zip(pieces[1::2], pieces[2::2], strict=True)
        if file == "<stdin>" or re.match(r"cuda|.*_types\.h", file.removeprefix(f"{include}/"))
    )
    code = re.sub(r"^\s*#.*|\b_Alignas\(\d+\)", "", own, flags=re.M)
    printer, prototypes, lines = c_generator.CGenerator(), {}, []
    for node in CParser().parse(_KNOWN_TO_CFFI + code).ext[_KNOWN_TO_CFFI.count(";") :]:
        if isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.FuncDecl):
            parameters = node.type.args.params if node.type.args else []
            result = printer.visit(c_ast.Typename(None, [], None, node.type.type)).removesuffix(node.name).strip()
            written, names = ", ".join(map(printer.visit, parameters)), [each.name or "" for each in parameters]
            prototypes[node.name] = Prototype(node.name, result, written or "void", ", ".join(names))
        elif not isinstance(node, c_ast.FuncDef):
            lines.append(f"{printer.visit(node)};")
    lines += (f"typedef {each.result} (*{each.name}_t)({each.parameters});" for each in prototypes.values())
    text = "\n".join(lines)
    defined = set(re.findall(r"struct (\w+)\s*\{", text))
    text = re.sub(r"\bstruct (\w+) \*", lambda found: found[0] if found[1] in defined else "uintptr_t ", text)
    text = re.sub(r"\bvoid \*", "uintptr_t ", text)
    text = re.sub(r"sizeof\(([\w *]+)\)", lambda found: "8" if "*" in found[1] else "4", text)  # of pointers and enums
    ffi = cffi.FFI()
    ffi.cdef(text + "".join(f"\n#define {name} {value}" for name, value in dict(_NUMBER.findall(own)).items()))
    return Declarations(list(prototypes.values()), ffi)


def other_calls(include: Path, known: set[str]) -> list[Prototype]:
    """Those of OpenGL, EGL and VDPAU, whose headers need others. They are exported only to be refused."""
    names = (
        name
        for header in sorted(include.glob("cuda*.h"))
        if re.search("gl|vdpau", header.name, re.I)
        for name in re.findall(r"\b(?:CUDAAPI|CUDARTAPI) (cu\w+)\(", header.read_text(errors="replace"))
    )
    return [Prototype(name, "int", "void", "") for name in dict.fromkeys(names) if name not in known]
