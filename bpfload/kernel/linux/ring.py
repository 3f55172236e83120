"""Maps a BPF or perf ring, for the extension to read."""

from __future__ import annotations

import errno

from bpfload._native import Ring
from bpfload.kernel.linux.refusals import explained

_HINTS = {
    errno.EPERM: (
        "it would pass the limit on locked memory",
        "a smaller buffer, or raise `ulimit -l` or kernel.perf_event_mlock_kb",
    )
}


def map_ring(fd: int, size: int, *, is_perf: bool) -> Ring:
    """`size` is that of the data: a power of two, in whole pages."""
    with explained(f"cannot map a buffer of {size} bytes", _HINTS if is_perf else None):
        return Ring(fd, size, is_perf)
