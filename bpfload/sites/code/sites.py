"""Makes a resolved site in a program safe to probe, and exact in its count."""

from __future__ import annotations

from typing import Any

from bpfload.errors import ResolveError
from bpfload.lang import ir
from bpfload.lang.ir import Copy, CString, Load, Reg, Source
from bpfload.lang.model import Probe, Site
from bpfload.sites.code.exits import entry_address, loops_of
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.placement import Needs, safe_address
from bpfload.target import Target


def placed(site: Site, probe: Probe, target: Target) -> Site:
    """The same site, or one beside it where the kernel would get its instruction wrong."""
    assert site.binary
    text, point = library_of(target).text(site.binary), probe.point
    here = NativeFunction(text, site.address)
    if site.is_return:
        check_entry(here)
        return site._replace(force=probe.force)
    is_entry = point.function and not (point.line or site.caller) and point.offset is None
    if is_entry and starts_with_loop(here, target):
        site = site._replace(loop_head=site.file_offset)
        if target.has("bpf_cookie") is False:
            doubt = f"{site.function} starts with a loop, and before Linux 5.15 each pass is a hit"
            site = site._replace(loop_head=0, may_be_over=(*site.may_be_over, doubt))
    sources = [fetch.source for fetch in site.fetches if fetch.source is not None]
    nodes = [node for source in sources for node in ir.nodes(source)]
    registers = {node.name for node in nodes if isinstance(node, Reg)}
    reads = any(isinstance(node, Load | Copy | CString) for node in nodes)
    needs = Needs(registers | ({text.arch.stack_pointer} if site.loop_head else set()), reads)
    step = safe_address(text, site.address, needs, target.version()) - site.address
    if not step:
        return site
    ip = Reg(text.arch.instruction_pointer)
    return site._replace(
        address=site.address + step,
        file_offset=site.file_offset + step,
        symbol_offset=site.symbol_offset + step,
        fetches=tuple(f._replace(source=_moved(f.source, ip, step)) for f in site.fetches),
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


def _moved(source: Source | None, ip: Reg, step: int) -> Source | None:
    """Addresses that count from the probe's own are to count from where that was."""

    def rebuilt(node: Any) -> Any:
        if isinstance(node, Reg) and node == ip:
            return ir.binary("-", node, step)
        if type(node) is tuple:
            return tuple(map(rebuilt, node))
        return type(node)(*map(rebuilt, node)) if isinstance(node, tuple) else node

    moved: Source | None = rebuilt(source)
    return moved
