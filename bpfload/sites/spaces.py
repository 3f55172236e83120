"""What differs between a program and the kernel: run-time addresses, and how to attach."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from bpfload.errors import ResolveError
from bpfload.formats.elf.file import STT_OBJECT, Section
from bpfload.formats.image import Image
from bpfload.lang.ir import FUNCTION, Load, Reg, Value, binary, const, on_this_cpu
from bpfload.lang.missing import Reason, Unavailable
from bpfload.lang.model import Site
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.formats.kallsyms import Kallsyms, KernelSymbol
    from bpfload.target import Target

ROOT_SEES_ADDRESSES = "running as root, with kernel.kptr_restrict below 2"

_PAGE = 4096
_FEW_NAMES = 30  # after these, parsing all of kallsyms pays
# Code that is freed after start-up, or that the kernel keeps kprobes out of.
_CLOSED_SECTIONS = (".init", ".exit", ".meminit", ".altinstr", ".head", ".discard", ".noinstr")
_CLOSED_SPANS = ("noinstr", "entry", "kprobes", "cpuidle", "irqentry")


class Here(NamedTuple):
    """A probe's address. On return, that is its function's."""

    address: int
    is_return: bool = False


class Space(Protocol):
    image: Image
    user: bool

    def static(self, address: int, here: Here, is_storage: bool = False) -> Value:
        """Where an address of the file is at run time. `is_storage` if a variable is read there."""

    def thread_local(self, offset: int, here: Here) -> Value:
        """Where the running thread has that offset of the file's thread-local block."""

    def refusal(self, address: int) -> str:
        """Why no probe can be put there, if so."""

    def in_file(self, address: int) -> int:
        """The image's own address for one that the user gave."""

    def placed(self, site: Site, address: int) -> Site:
        """The site, with what attaching needs."""


class ProgramSpace:
    user = True

    def __init__(self, image: Image, target: Target) -> None:
        self.image, self._target = image, target

    def static(self, address: int, here: Here, is_storage: bool = False) -> Value:
        image = self.image
        if image.section_of(address) is None:
            raise Unavailable(Reason.OPTIMISED_OUT, "the linker discarded it")
        if image.elf.type == "ET_EXEC":
            return const(address)
        ip: Value = Reg(image.arch.instruction_pointer)
        if here.is_return:  # the saved ip is then the caller's, which may be in another file
            ip = FUNCTION
        for start, size, slot in self._interposable:
            if start <= address < start + size:
                return binary(
                    "+", Load(binary("+", ip, slot - here.address), 8, True), address - start
                )
        return binary("+", ip, address - here.address)

    def thread_local(self, offset: int, here: Here) -> Value:
        from bpfload.sites.thread_locals import address_of

        if self.image.arch.name != self._target.arch.name:
            raise Unavailable(
                Reason.OUT_OF_REACH, "it is thread-local, in a file for another machine"
            )
        return address_of(offset, self.image.elf, self._target, lambda at: self.static(at, here))

    def refusal(self, address: int) -> str:
        return ""

    def in_file(self, address: int) -> int:
        return address

    def placed(self, site: Site, address: int) -> Site:
        elf = self.image.elf
        return site._replace(binary=elf.path, file_offset=elf.file_offset(address) or 0)

    @cached_property
    def _interposable(self) -> list[tuple[int, int, int]]:
        """A library's exported variable may live in the program, so its code asks the GOT."""
        elf, kind = self.image.elf, self.image.arch.glob_dat
        symbols = elf.symbols("SHT_DYNSYM")
        slots = elf.relocations(elf.section_at(0)) if symbols else []
        named = [
            (symbols[r.symbol], r.offset)
            for r in slots
            if r.type == kind and r.symbol < len(symbols)
        ]
        return [(s.value, s.size, slot) for s, slot in named if s.section and s.type == STT_OBJECT]


class KernelSpace:
    """vmlinux or a module. Without `kallsyms`, nothing is known of the running kernel."""

    user = False

    def __init__(self, image: Image, module: str | None, kallsyms: Kallsyms | None) -> None:
        self.image, self._module, self._kallsyms = image, module, kallsyms
        self._running: dict[str, list[KernelSymbol]] = {}
        self._slides: dict[int, int | None] = {}

    def static(self, address: int, here: Here, is_storage: bool = False) -> Value:
        section = self.image.section_of(address) if address else None
        if section is None:
            raise Unavailable(Reason.OPTIMISED_OUT, "the linker discarded it")
        if section.name.startswith(".init"):
            raise Unavailable(Reason.OPTIMISED_OUT, "the kernel freed it after start-up")
        if "percpu" not in section.name:
            return self._moved(address, section, here)
        offsets = self._address_of("__per_cpu_offset") if is_storage and not self._module else None
        if not offsets:
            raise Unavailable(
                Reason.OUT_OF_REACH,
                "it is a module's per-CPU variable, or the address of a per-CPU one",
            )
        # On x86-64 before Linux 6.15 they count from 0, and so do not move with the kernel.
        own = self._moved(address, section, here) if section.address else const(address)
        return on_this_cpu(own, self.static(offsets, here))

    def thread_local(self, offset: int, here: Here) -> Value:
        raise Unavailable(Reason.OUT_OF_REACH, "it is thread-local")

    def _moved(self, address: int, section: Section, here: Here) -> Value:
        if (slide := self._slide(section)) is not None:
            return const(address + slide)
        if here.is_return or self._module:
            raise Unavailable(
                Reason.OUT_OF_REACH, "kallsyms does not tell its address (as root, it may)"
            )
        # The saved ip is a few bytes off, and the kernel moves by whole pages.
        near = binary("+", Reg(self.image.arch.instruction_pointer), _PAGE // 2 - here.address)
        return binary("+", binary("&", near, -_PAGE), address)

    def refusal(self, address: int) -> str:
        section = self.image.section_of(address)
        is_closed = section is not None and section.name.startswith(_CLOSED_SECTIONS)
        if is_closed or any(start <= address < end for start, end in self._closed_spans):
            return "the kernel frees that code after start-up, or allows no kprobes in it"
        return ""

    def in_file(self, address: int) -> int:
        """vmlinux's addresses are as in its file. A module's count from the start of .text."""
        text = self.image.loaded_section(".text") if self.image.is_relocatable else None
        return address + (text.address if text else 0)

    def placed(self, site: Site, address: int) -> Site:
        site = site._replace(module=self._module)
        namesakes = self._named(site.symbol) if site.symbol else []
        if self._kallsyms is None or len(namesakes) == 1:
            return site
        section = self.image.section_of(address)
        if section and (slide := self._slide(section)) is not None:
            return site._replace(kernel_address=address + slide)
        if not self._module and (start := self._address_of("_stext")):
            return site._replace(symbol="_stext", symbol_offset=address - start)
        cause = "kallsyms hides its addresses" if namesakes else "it is not in kallsyms"
        raise ResolveError(f"cannot tell where {site} is loaded", cause, ROOT_SEES_ADDRESSES)

    @cached_property
    def _closed_spans(self) -> list[tuple[int, int]]:
        if self._module:
            return []
        known = {symbol.name: symbol.address for symbol in self.image.symbols.named("__*_text_*")}
        edges = [
            known.get(f"__{s}_text_{edge}") for s in _CLOSED_SPANS for edge in ("start", "end")
        ]
        return [(s, e) for s, e in zip(edges[::2], edges[1::2], strict=True) if s and e]

    def _address_of(self, name: str) -> int | None:
        return next((s.address for s in self.image.symbols.named(name) if s.name == name), None)

    def _slide(self, section: Section) -> int | None:
        """vmlinux moves as one, and each section of a module on its own."""
        key = section.number if self._module else 0
        if self._kallsyms and key not in self._slides:
            symbols = self.image.symbols
            anchors = (not self._module and symbols.named("_stext")) or symbols.named("*")
            counts: dict[str, int] = defaultdict(int)
            for symbol in anchors:
                counts[symbol.name] += 1
            self._slides[key] = None
            for symbol in anchors:
                is_near = symbol.section == key if key else symbol.may_be_code
                if is_near and symbol.name and counts[symbol.name] == 1:
                    own = [s for s in self._named(symbol.name) if s.module == self._module]
                    if len(own) == 1:
                        self._slides[key] = (
                            own[0].address - symbol.address if own[0].address else None
                        )
                        break
        return self._slides.get(key)

    def _named(self, name: str) -> list[KernelSymbol]:
        if self._kallsyms is None:
            return []
        if len(self._running) >= _FEW_NAMES:
            return self._all_running.get(name, [])
        if name not in self._running:
            self._running[name] = self._kallsyms.named(name)
        return self._running[name]

    @cached_property
    def _all_running(self) -> dict[str, list[KernelSymbol]]:
        by_name = defaultdict(list)
        for symbol in self._kallsyms.symbols if self._kallsyms else ():
            by_name[symbol.name].append(symbol)
        return by_name
