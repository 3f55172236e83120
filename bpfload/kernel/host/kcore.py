"""The running kernel's memory, which /proc/kcore shows as a core file that cannot be mapped."""

from __future__ import annotations

import os
import struct
from contextlib import suppress

_HEADER = struct.Struct("=32xQ14xHH")  # where the segments' table is, and its rows' size and number
_SEGMENT = struct.Struct("=I4xQQ8xQ")  # type, offset, address, size
_LOAD = 1


def read(address: int, size: int) -> bytes | None:
    """None without root, under lockdown, and in a kernel that lacks the file."""
    with suppress(OSError, struct.error), open("/proc/kcore", "rb", buffering=0) as file:
        table_at, row_size, rows = _HEADER.unpack(file.read(_HEADER.size))
        table = os.pread(file.fileno(), rows * row_size, table_at)
        for at in range(0, len(table), row_size):
            kind, offset, start, length = _SEGMENT.unpack_from(table, at)
            if kind == _LOAD and start <= address < start + length:
                return os.pread(file.fileno(), size, offset + address - start)
    return None
