"""perf's map files, in which a JIT compiler names the code that it generates."""

from __future__ import annotations

import os
import re
import stat

from bpfload import text
from bpfload.symbols.ranges import Ranges

_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]{1,16}) +(?:0x)?([0-9a-fA-F]{1,16}) +([^\r\n]+)", re.M)
_MOST_BYTES = 1 << 28


def map_path(pid: int) -> str:
    return f"/tmp/perf-{pid}.map"


def read_map(pid: int) -> Ranges[tuple[int, str]]:
    """Each function's start and name. A later line replaces the code that it overlaps."""
    functions: Ranges[tuple[int, str]] = Ranges()
    try:
        with open(
            os.open(map_path(pid), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb"
        ) as file:
            data = file.read(_MOST_BYTES) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
    except OSError:
        return functions
    for line in _LINE.finditer(data):
        start = int(line[1], 16)
        functions.put(start, start + int(line[2], 16), (start, text.decode(line[3])))
    return functions
