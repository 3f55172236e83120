"""The provider for places in a program, and in a kernel or module that has its debug info."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from glob import escape
from typing import TYPE_CHECKING
from weakref import ref

from bpfload.errors import BpfError, ResolveError, UsageError
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.symtab import SymbolTable
from bpfload.formats.image import Image
from bpfload.lang.model import Probe
from bpfload.sites import binaries, linking
from bpfload.sites.code.library import library_of
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.sites.spaces import KernelSpace, ProgramSpace, Space
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.formats.dwarf.index import DebugInfo


def find(search: Search) -> list[Candidate] | None:
    space = open_space(search)
    if space is None:
        return None
    from bpfload.sites.providers.dwarf_names import DwarfCandidate
    from bpfload.sites.spots.search import find_spots

    spots = find_spots(space, search.probe, search.warnings)
    return [
        DwarfCandidate(search.target, space, spot, search.probe.point.is_return) for spot in spots
    ]


def open_space(search: Search) -> Space | None:
    """None for a kernel or module that has no debug file."""
    probe, target, attaching = search.probe, search.target, search.attaching
    if probe.binary:
        return _program(binaries.find_binary(probe.binary, target), target, attaching)
    module = probe.module.replace("-", "_") if probe.module else None
    path, open_image = target.debug_file(module), library_of(target).image
    if path and not module and (holder := _module_holding(probe, target, open_image(path))):
        module, path = holder, target.debug_file(holder)
    if path is None:
        return None
    image, running = open_image(path), target.build_id(module)
    if is_foreign(image, running):
        what = f"{path} is not the debug info of the running {module or 'kernel'}"
        if attaching:
            ours, theirs = ((each or b"").hex() for each in (image.elf.build_id, running))
            cause = f"its build id is {ours}, not {theirs}"
            raise ResolveError(
                what, cause, f"the debug package of {target.release or 'this kernel'}"
            )
        search.warnings.append(what)
        return KernelSpace(image, module, None)
    kallsyms = target.kallsyms()
    if kallsyms is None:
        search.assumptions.append("each kernel function's name is unique (kallsyms was not read)")
    elif attaching and module and not kallsyms.has_module(module):
        raise ResolveError(f"module {module} is not loaded", remedy=f"modprobe {module}")
    return KernelSpace(
        image,
        module,
        kallsyms if not module or (kallsyms and kallsyms.has_module(module)) else None,
    )


def _program(path: str, target: Target, attaching: bool) -> ProgramSpace:
    image = library_of(target).image(path, binaries.root_of(target))
    if attaching:
        text = image.elf.section(".text")
        if image.is_relocatable or (text and text.type == "SHT_NOBITS"):
            cause = "it is an object file or only debug info, and so never runs"
            raise UsageError(f"cannot probe {path}", cause, "the program or library itself")
        if image.arch.name != target.arch.name:
            raise UsageError(
                f"cannot probe {path}", f"it is for {image.arch.name}, not {target.arch.name}"
            )
    return ProgramSpace(_with_libraries(image, target), target)


def _with_libraries(image: Image, target: Target) -> Image:
    if image.info:
        # The image is kept for as long as the target lives, and so must not keep that alive.
        image.info.homes_of = partial(_homes_of, image.elf.path, ref(target))
    return image


def _homes_of(own: str, living: ref[Target], name: str) -> Iterator[DebugInfo]:
    """Only a library with a mangled symbol of that class is worth opening its debug info for."""
    if (target := living()) is None:
        return
    root = binaries.root_of(target)
    paths = linking.files_of_process(target.pid) if target.pid else []
    for path in paths or linking.files_of_command(own, os.environ):
        with suppress(BpfError, OSError):
            path = binaries.find_binary(path, target)
            symbols = SymbolTable([ElfFile.open(path)]).named(f"_Z*{len(name)}{escape(name)}*")
            if not os.path.samefile(path, own) and any(symbol.section for symbol in symbols):
                other = _with_libraries(library_of(target).image(path, root), target)
                yield from filter(None, [other.info])


def _module_holding(probe: Probe, target: Target, vmlinux: Image) -> str | None:
    """A function of a loaded module needs no `module=`."""
    name = probe.point.function
    if not name or is_foreign(vmlinux, target.build_id(None)) or vmlinux.symbols.named(name):
        return None
    if not (kallsyms := target.kallsyms()):
        return None
    modules = {symbol.module for symbol in kallsyms.named(name)}
    return modules.pop() if len(modules) == 1 else None


def is_foreign(image: Image, running: bytes | None) -> bool:
    return bool(running and image.elf.build_id and running != image.elf.build_id)
