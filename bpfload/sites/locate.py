"""Opens the file that a probe is in, and finds its sites there, as yet without arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from bpfload.errors import ResolveError, UsageError
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.image import Image
from bpfload.lang.model import Argument, Fetch, Probe, Site, SiteWarning
from bpfload.sites import binaries
from bpfload.sites.code.library import identity
from bpfload.sites.spaces import KernelSpace, ProgramSpace, Space
from bpfload.target import Target

if TYPE_CHECKING:
    from collections.abc import Sequence

# Probes in one file share what has been read of it, for as long as their target lives.
_IMAGES: WeakKeyDictionary[Target, dict[tuple[object, ...], Image]] = WeakKeyDictionary()


class Candidate(Protocol):
    """A site in the making. `errors` holds, by name, the arguments that mean nothing there."""

    errors: dict[str, ResolveError]

    def names(self, parameters_only: bool = False) -> list[str]: ...
    def settle(self, arguments: Sequence[Argument]) -> None: ...
    def fetch(self, argument: Argument) -> Fetch: ...
    def site(self) -> Site: ...
    def doubts(self) -> list[SiteWarning]: ...
    def lack_of_names(self) -> str:
        """Why no variable is known, unless the function simply has none."""


class Findings(NamedTuple):
    warnings: list[str]
    assumptions: list[str]


def candidates(
    probe: Probe, target: Target, notes: Findings, attaching: bool, strings: bool
) -> list[Candidate]:
    space = open_space(probe, target, notes, attaching)
    if space is None:
        from bpfload.sites.providers.btf import BtfFetcher, find_sites

        sites = find_sites(probe, target, notes.assumptions)
        if probe.inlines and probe.point.function and not probe.point.is_return:
            notes.assumptions.append(
                f"{probe.point.function} is not inlined anywhere (only DWARF would tell)"
            )
            unseen = f"inlined copies of {probe.point.function} cannot be seen without debug info"
            sites = [site._replace(may_be_short=(unseen,)) for site in sites]
        return [BtfFetcher(target, site, strings) for site in sites]
    from bpfload.sites.providers.dwarf import Fetcher
    from bpfload.sites.spots.search import find_spots

    spots = find_spots(space, probe, notes.warnings)
    return [Fetcher(space, spot, probe.point.is_return, strings) for spot in spots]


def open_space(probe: Probe, target: Target, notes: Findings, attaching: bool) -> Space | None:
    """None for a kernel or module that has no debug file."""
    if probe.binary:
        return _program(binaries.find_binary(probe.binary, target), target, attaching)
    module = probe.module.replace("-", "_") if probe.module else None
    path = target.debug_file(module)
    if path and not module and (holder := _module_holding(probe, target, _image(path, target))):
        module, path = holder, target.debug_file(holder)
    if path is None:
        return None
    image, running = _image(path, target), target.build_id(module)
    if _is_foreign(image, running):
        what = f"{path} is not the debug info of the running {module or 'kernel'}"
        if attaching:
            ours, theirs = ((each or b"").hex() for each in (image.elf.build_id, running))
            cause = f"its build id is {ours}, not {theirs}"
            raise ResolveError(
                what, cause, f"the debug package of {target.release or 'this kernel'}"
            )
        notes.warnings.append(what)
        return KernelSpace(image, module, None)
    kallsyms = target.kallsyms()
    if kallsyms is None:
        notes.assumptions.append("each kernel function's name is unique (kallsyms was not read)")
    elif attaching and module and not kallsyms.has_module(module):
        raise ResolveError(f"module {module} is not loaded", remedy=f"modprobe {module}")
    return KernelSpace(
        image,
        module,
        kallsyms if not module or (kallsyms and kallsyms.has_module(module)) else None,
    )


def _program(path: str, target: Target, attaching: bool) -> ProgramSpace:
    image = _image(path, target, binaries.root_of(target))
    if attaching:
        text = image.elf.section(".text")
        if image.is_relocatable or (text and text.type == "SHT_NOBITS"):
            cause = "it is an object file or only debug info, and so never runs"
            raise UsageError(f"cannot probe {path}", cause, "the program or library itself")
        if image.arch.name != target.arch.name:
            raise UsageError(
                f"cannot probe {path}", f"it is for {image.arch.name}, not {target.arch.name}"
            )
    return ProgramSpace(image, target)


def _module_holding(probe: Probe, target: Target, vmlinux: Image) -> str | None:
    """A function of a loaded module needs no `module=`."""
    name = probe.point.function
    if not name or _is_foreign(vmlinux, target.build_id(None)) or vmlinux.symbols.named(name):
        return None
    if not (kallsyms := target.kallsyms()):
        return None
    modules = {symbol.module for symbol in kallsyms.named(name)}
    return modules.pop() if len(modules) == 1 else None


def _is_foreign(image: Image, running: bytes | None) -> bool:
    return bool(running and image.elf.build_id and running != image.elf.build_id)


def _image(path: str, target: Target, root: str = "") -> Image:
    images, key = _IMAGES.setdefault(target, {}), (path, root, *identity(path))
    if key not in images:
        images[key] = Image(ElfFile.open(path), root)
    return images[key]
