"""Makes a resolved site in a program safe to probe, and exact in its count."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from bpfload.errors import ResolveError
from bpfload.lang import ir
from bpfload.lang.ir import AtEntry, Copy, CString, Load, Reg, Source
from bpfload.lang.kept import EXIT
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Probe, Site
from bpfload.lang.nodes import rewritten, walk
from bpfload.sites.code.exits import entry_address, loops_of
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.placement import Needs, equivalents, safe_address
from bpfload.sites.code.text import ProgramText
from bpfload.target import Target

T = TypeVar("T")
_CHANGED = ir.Unknown(
    Absent(Reason.OVERWRITTEN, "the first instruction, which cannot be probed, may change it")
)
_FORCED = ir.Unknown(Absent(Reason.OUT_OF_REACH, "with force=yes, no exit is probed"))


def placed(site: Site, probe: Probe, target: Target) -> Site:
    """The same site, or one beside it where the kernel would get its instruction wrong."""
    assert site.binary
    text, point = library_of(target).text(site.binary), probe.point
    here = NativeFunction(text, site.address)
    if site.is_return:
        check_entry(here)
        if probe.force and not text.is_go:
            site = _rewritten(site, lambda node: _FORCED if node == EXIT else None)
        return _kept_where_seen(site._replace(force=probe.force), here)
    site = site._replace(force=True) if probe.force else site
    is_entry = point.function and not (point.line or site.caller) and point.offset is None
    if is_entry and starts_with_loop(here, target):
        site = site._replace(loop_head=site.file_offset)
        if target.has("bpf_cookie") is False:
            doubt = f"{site.function} starts with a loop, and before Linux 5.15 each pass is a hit"
            site = site._replace(loop_head=0, may_be_over=(*site.may_be_over, doubt))
    if not hazard_at(text, site.address):
        return site
    stack = [text.arch.stack_pointer] if site.loop_head else []
    needs = _needs(tuple(fetch.source for fetch in site.fetches), *stack)
    safe = safe_address(text, site.address, needs, target.version(), force=probe.force)
    if not (step := safe - site.address):
        return site
    return site._replace(
        address=site.address + step,
        file_offset=site.file_offset + step,
        symbol_offset=site.symbol_offset + step,
        fetches=tuple(f._replace(source=_moved(f.source, text, step)) for f in site.fetches),
    )


def check_entry(function: NativeFunction) -> None:
    """A return probe has to see each call start."""
    if entry_address(*function) is None and (hazard := hazard_at(*function)):
        cause = f"no probe can see a call start: {hazard.cause}"
        raise ResolveError(f"cannot probe the return of {function}", cause, "one of its callers")


def starts_with_loop(function: NativeFunction, target: Target) -> bool:
    """Whether a jump leads back to its first instruction, as Go's does after growing the stack."""
    text, start = function
    piece = text.extent_of(start)
    if not piece or piece.start != start or not text.code(piece).is_target(start):
        return False
    return any(loops_of(library_of(target).body(function)))


def _needs(sources: tuple[Source | None, ...], *registers: str) -> Needs:
    nodes = list(walk(sources))
    reads = any(isinstance(node, Load | Copy | CString) for node in nodes)
    return Needs({*registers, *(node.name for node in nodes if isinstance(node, Reg))}, reads)


def _moved(source: T, text: ProgramText, step: int) -> T:
    """Addresses that count from the probe's own are to count from where that was."""
    ip = Reg(text.arch.instruction_pointer)
    return rewritten(source, lambda node: ir.binary("-", ip, step) if node == ip else None)


def _kept_where_seen(site: Site, function: NativeFunction) -> Site:
    """A call may be seen only after an instruction that has changed what its return needs."""
    text, start = function
    seen = entry_address(text, start) or start

    def replacement(node: object) -> Source | None:
        if not isinstance(node, AtEntry):
            return None
        is_same = seen in equivalents(text, start, _needs((node,)))
        return _moved(node, text, seen - start) if is_same else _CHANGED

    return site if seen == start else _rewritten(site, replacement)


def _rewritten(site: Site, replacement: Callable[[object], Source | None]) -> Site:
    fetches = (f._replace(source=rewritten(f.source, replacement)) for f in site.fetches)
    return site._replace(fetches=tuple(fetches))
