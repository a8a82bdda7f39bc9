"""ptxas as an oracle: what it puts in a cubin."""

import struct

import pytest

from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.errors import MissingToolError


def sections(ptx, target="sm_90"):
    """The bytes of each ELF section, by name. Skips the test where there is no ptxas."""
    try:
        cubin = assemble(ptx, target)
    except MissingToolError as error:
        pytest.skip(str(error))
    (table,), (count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3C)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + 64 * index) for index in range(count)]
    return {
        cubin[headers[names][1] + name :].partition(b"\0")[0].decode(): cubin[start : start + size]
        for name, start, size in headers
    }


def parameter_offsets(ptx, target):
    """Those of the entry k, from the records of EIATTR_KPARAM_INFO (0x17) and its wide form (0x45)."""
    info, place, found = sections(ptx, target)[".nv.info.k"], 0, {}
    while place < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, place)
        if attribute in (0x17, 0x45):
            ordinal, offset = struct.unpack_from("<HH", info, place + 8)
            found[ordinal] = offset
        place += 4 + size * (form == 4)
    return [found[ordinal] for ordinal in sorted(found)]
