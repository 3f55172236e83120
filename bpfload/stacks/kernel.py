"""Names in the kernel, in its modules and in BPF code, as they were during a recording."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property

from bpfload import proc
from bpfload.errors import BpfWarning
from bpfload.formats.kallsyms import Kallsyms, KernelSymbol
from bpfload.perfdata.records import KERNEL_DSO, Ksymbol, Mmap, same_build_id
from bpfload.stacks import buildids, procfs
from bpfload.stacks.ranges import Ranges

BPF_DSO = "[bpf]"
# kallsyms gives no sizes. An address this far from any symbol lies in code that has none.
_LARGEST_FUNCTION = 1 << 18
_ENDS = ("_etext", "_einittext")


def warn_of_hidden_addresses() -> None:
    cause = "its addresses are hidden without CAP_SYSLOG; run as root, or with that too"
    if (level := int(proc.read("/proc/sys/kernel/kptr_restrict") or 0)) >= 2:
        cause = f"kernel.kptr_restrict={level} hides its addresses even from root; set that to 1"
    warnings.warn(f"kernel code will have no names: {cause}", BpfWarning, 2)


class KernelNames:
    def __init__(self, live: bool, build_ids: Mapping[str, bytes], given: bytes | None) -> None:
        self._live, self._build_ids = live, build_ids
        self._given = None if given is None else Kallsyms(given)
        self._image: Mmap | None = None
        self._modules: Ranges[Mmap] = Ranges()
        self._generated: Ranges[Ksymbol] = Ranges()

    def apply(self, record: Mmap | Ksymbol) -> None:
        end = record.address + record.length
        if isinstance(record, Ksymbol):
            self._generated.put(record.address, end, None if record.removed else record)
        elif record.path.startswith(KERNEL_DSO):
            self._image = record
        else:
            self._modules.put(record.address, end, record)

    def find(self, address: int) -> tuple[str | None, str | None, int]:
        """The symbol if there is one, what holds it, and the offset into it."""
        if generated := self._generated.at(address):
            return generated.name, BPF_DSO, address - generated.address
        module = self._modules.at(address)
        dso = module.path if module else KERNEL_DSO
        kallsyms, slide = self._table
        symbol = kallsyms.containing(address - slide)
        offset = address - slide - symbol.address if symbol else 0
        if not symbol or offset >= _LARGEST_FUNCTION or not symbol.is_code or symbol.name in _ENDS:
            return None, self._holder(address), 0
        if self._live:
            return symbol.name, f"[{symbol.module}]" if symbol.module else dso, offset
        # Modules and BPF code move with each load, so the list may know other ones there.
        if (symbol.module or module) and (slide or not self._lies_in(symbol, module)):
            return None, self._holder(address), 0
        return symbol.name, dso, offset

    def _holder(self, address: int) -> str | None:
        """Code that no record tells of, such as a seccomp filter, is not in the kernel's image."""
        if module := self._modules.at(address):
            return module.path
        image = self._image
        is_outside = image and image.address and not 0 <= address - image.address < image.length
        return None if is_outside else KERNEL_DSO

    @staticmethod
    def _lies_in(symbol: KernelSymbol, module: Mmap | None) -> bool:
        if module is None or symbol.address < module.address:
            return False
        name = os.path.basename(module.path).strip("[]").partition(".ko")[0]
        return name.replace("-", "_") == symbol.module

    @cached_property
    def _table(self) -> tuple[Kallsyms, int]:
        """The symbols, and how far the recorded kernel lay from them."""
        if self._live:
            kallsyms = self._given or Kallsyms(proc.read("/proc/kallsyms"))
            if not kallsyms.containing((1 << 64) - 1):
                warn_of_hidden_addresses()
            return kallsyms, 0
        image = self._image
        build_id = (image and image.build_id) or self._build_ids.get(KERNEL_DSO)
        moved = None
        for kallsyms in [self._given] if self._given else self._sources(build_id):
            slide = self._slide(kallsyms)
            if slide == 0:
                return kallsyms, 0
            # With no id to go by, only the same place in memory shows that it is the same kernel.
            if slide is not None and (build_id or self._given):
                moved = kallsyms, slide
        if moved:
            return moved
        message = "no kernel symbols: the recorded kernel's are hidden or elsewhere; try --kallsyms"
        warnings.warn(message, BpfWarning, 1)
        return Kallsyms(b""), 0

    def _sources(self, build_id: bytes | None) -> Iterator[Kallsyms]:
        paths = list(buildids.candidates(build_id, KERNEL_DSO)) if build_id else []
        if not build_id or same_build_id(build_id, procfs.kernel_build_id()):
            paths.insert(0, "/proc/kallsyms")
        return (Kallsyms(data) for data in map(proc.read, paths) if data)

    def _slide(self, kallsyms: Kallsyms) -> int | None:
        """The image's record has a symbol's name in its path, and that symbol's address."""
        if self._image is None or not self._image.offset:
            return 0 if self._given else None
        reference = kallsyms.named(self._image.path.removeprefix(KERNEL_DSO) or "_text")
        if reference and reference[0].address:
            return self._image.offset - reference[0].address
        return 0 if self._given and not reference else None
