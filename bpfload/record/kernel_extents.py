"""Where the code of the kernel's image and of each module lies.

Only /proc/kallsyms tells, and listing that takes longer than all else that starts a recording. So
the answer is kept for as long as the same kernel runs with the same modules.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress

from bpfload import cache, proc
from bpfload.formats.kallsyms import Kallsyms
from bpfload.tuples import NamedTuple

_CACHE_ENTRY = "kernel", "extents"
_LISTED_AT_ONCE = 4096


class KernelExtent(NamedTuple):
    name: str  # a module's, or for the image that of its first symbol
    address: int
    size: int


def kernel_extents(kallsyms: Callable[[], Kallsyms], use_cache: bool) -> list[KernelExtent]:
    """The image comes first. There are none if the addresses are hidden."""
    rows = [line.split() for line in proc.read("/proc/modules").decode().splitlines()]
    modules = [KernelExtent(row[0], int(row[5], 16), int(row[1])) for row in rows if len(row) > 5]
    boot = proc.read("/proc/sys/kernel/random/boot_id")
    # The first symbols show whether this process may see addresses.
    stamp = ascii((boot, modules, _first_symbols())).encode()
    stored = cache.read(*_CACHE_ENTRY) if use_cache and boot else None
    if stored and stored.startswith(stamp):
        return [KernelExtent(*extent) for extent in json.loads(stored[len(stamp) :])]
    extents = list(_extents(kallsyms(), modules))
    if use_cache and extents:
        cache.write(*_CACHE_ENTRY, stamp + json.dumps(extents).encode())
    return extents


def _first_symbols() -> bytes:
    with suppress(OSError), open("/proc/kallsyms", "rb", buffering=0) as file:
        return file.read(_LISTED_AT_ONCE)
    return b""


def _extents(kallsyms: Kallsyms, modules: list[KernelExtent]) -> Iterator[KernelExtent]:
    first = kallsyms.named("_text") or kallsyms.named("_stext")  # some kernels list no _text
    if not first or not (start := first[0].address):
        return
    yield KernelExtent(first[0].name, start, kallsyms.address("_etext") - start)
    kallsyms = kallsyms.beyond_image()
    for name, address, size in sorted(modules, key=lambda module: module.address):
        # The size counts data too, which since Linux 6.4 lies elsewhere.
        other = kallsyms.after(address)
        while other and other.module == name and other.address < address + size:
            other = kallsyms.after(other.address)
        if address:
            yield KernelExtent(name, address, min(size, other.address - address) if other else size)
