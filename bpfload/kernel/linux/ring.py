"""Maps a BPF or perf ring, for the extension to read."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

from bpfload.errors import UnsupportedError
from bpfload.kernel.linux.refusals import explained

if TYPE_CHECKING:
    from bpfload._native import Ring

_HINTS = {
    errno.EPERM: (
        "it would pass the limit on locked memory",
        "a smaller buffer, or raise `ulimit -l` or kernel.perf_event_mlock_kb",
    )
}


def map_ring(fd: int, size: int, *, is_perf: bool) -> Ring:
    """`size` is that of the data: a power of two, in whole pages."""
    try:
        from bpfload._native import Ring
    except ImportError:
        raise UnsupportedError(
            "cannot read events",
            "bpfload was installed without its C extension",
            "install the wheel, or a C compiler and Python's headers and then bpfload again",
        ) from None
    with explained(f"cannot map a buffer of {size} bytes", _HINTS if is_perf else None):
        return Ring(fd, size, is_perf)
