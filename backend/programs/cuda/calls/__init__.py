"""The calls that are served, by subject. Importing a module registers its own."""

from . import copies, devices, errors, functions, graphs, launches, lookup, memory, modules, streams, tensor_maps

__all__ = [
    "copies",
    "devices",
    "errors",
    "functions",
    "graphs",
    "launches",
    "lookup",
    "memory",
    "modules",
    "streams",
    "tensor_maps",
]
