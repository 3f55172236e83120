"""Chooses, for each function, between the kernel's return probe and probes on its exits."""

from __future__ import annotations

from collections.abc import Mapping

from bpfload.sites.code import harmless
from bpfload.sites.code.exits import ExitProbes
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.target import Target


def routed(
    target: Target,
    forced: Mapping[NativeFunction, bool],
    *,
    abroad: bool,
    prefers_exits: bool = False,
) -> tuple[set[NativeFunction], ExitProbes]:
    """The functions that get the kernel's probe, and the route to the returns of the others.

    `forced` says of each function whether the user wants the kernel's probe even if it may harm.
    """
    library = library_of(target)
    usable = [f for f in forced if not f.text.is_go and hazard_at(*f) is None]
    texts = () if prefers_exits else {function.text for function in usable}
    tolerant = {
        text
        for text in texts
        if harmless.survives_return_probe(text, target) and harmless.has_no_signal_handlers(text)
    }
    leaves = {f for f in usable if f.text in tolerant and harmless.is_plain_leaf(library.body(f))}
    by_kernel = leaves | {function for function in usable if forced[function]}
    route = ExitProbes(library, [f for f in forced if f not in by_kernel], abroad)
    # The exits of these are probed anyway. So they report their returns before their callers do.
    if called := leaves.intersection(route.entries):
        by_kernel -= called
        route = ExitProbes(library, [f for f in forced if f not in by_kernel], abroad)
    return by_kernel, route
