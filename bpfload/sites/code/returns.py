"""Chooses, for each function, between the kernel's return probe and probes on its exits."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from bpfload.sites.code import harmless
from bpfload.sites.code.exits import ExitProbes
from bpfload.sites.code.hazards import hazard_at, may_upset_shadow_stack
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.target import Target


def routed(
    target: Target,
    forced: Mapping[NativeFunction, bool],
    *,
    abroad: bool,
    prefers_exits: bool = False,
    timed: Collection[NativeFunction] = (),
    is_launched: bool = False,
) -> tuple[set[NativeFunction], ExitProbes]:
    """The functions that get the kernel's probe, and the route to the returns of the others.

    `forced` says of each function whether the user wants the kernel's probe even if it may harm.
    That probe misses the return of a call that began before it. So a function that calls others
    gets it only if it is `timed`, as such a call has no duration anyway.
    """
    library = library_of(target)
    usable = [f for f in forced if not f.text.is_go and hazard_at(*f) is None]
    prefers_exits |= may_upset_shadow_stack(target, by_return=True)
    texts = () if prefers_exits else {function.text for function in usable}
    tolerant = {
        text
        for text in texts
        if harmless.survives_return_probe(text, target) and harmless.has_no_signal_handlers(text)
    }
    safe = {f for f in usable if f.text in tolerant and harmless.is_plain_leaf(library.body(f))}
    callers = [f for f in usable if f in timed and f.text in tolerant and f not in safe]
    safe.update(_harmless_callers(target, callers, is_launched=is_launched))
    by_kernel = safe | {function for function in usable if forced[function]}
    route = ExitProbes(library, [f for f in forced if f not in by_kernel], abroad)
    # The exits of these are probed anyway. So they report their returns before their callers do.
    if called := safe.intersection(route.entries):
        by_kernel -= called
        route = ExitProbes(library, [f for f in forced if f not in by_kernel], abroad)
    return by_kernel, route


def _harmless_callers(
    target: Target, functions: Collection[NativeFunction], *, is_launched: bool
) -> Iterator[NativeFunction]:
    """A program that runs already is likely to be waiting, and its user to expect that return."""
    for text in {function.text for function in functions}:
        from bpfload.sites.code.nesting import Nesting

        nesting = Nesting(library_of(target), text, may_wait=is_launched)
        yield from (f for f in functions if f.text is text and nesting.is_harmless(f.address))
