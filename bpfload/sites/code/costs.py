"""Says what a hit at a site in a program costs, without planning any program."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

from bpfload.formats.machine.emulation import is_emulated
from bpfload.lang.ir import Reg, Source
from bpfload.lang.model import Site
from bpfload.lang.nodes import walk
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.moves import Move, cheaper_place
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class SiteCost(NamedTuple):
    kind: Literal["emulated", "stepped"]  # what the kernel does with the probed instruction
    moved_by: int = 0  # bytes, from the site to that instruction

    def __str__(self) -> str:
        if self.kind == "stepped":
            return "single-stepped"
        return f"emulated at {self.moved_by:+}" if self.moved_by else "emulated"


def site_cost(site: Site, target: Target) -> SiteCost | None:
    """For any site but a return, if `probe` fetches its values and nothing else."""
    registers = registers_in(fetch.source for fetch in site.all_fetches)
    place = NativeFunction(library_of(target).text(site.binary or ""), site.address)
    may_move = not (site.force or site.semaphore)
    return cost_at(place, target, lambda move: may_move and move.can_restore(registers))


def cost_at(
    place: NativeFunction, target: Target, allows: Callable[[Move], bool]
) -> SiteCost | None:
    """None in a file that cannot run: one with only debug info, or one that is not linked."""
    text, address = place
    if text.image.is_relocatable or not (code := text.image.read(address, address + 16)):
        return None
    if is_emulated(text.arch.name, code, target.version()):
        return SiteCost("emulated")
    move = cheaper_place(text, address, target)
    return SiteCost("emulated", move.step) if move and allows(move) else SiteCost("stepped")


def registers_in(sources: Iterable[Source | None]) -> set[str]:
    return {node.name for node in walk(tuple(sources)) if isinstance(node, Reg)}
