"""The providers. Each is a module whose `find(search)` returns candidates, or None to pass."""

from __future__ import annotations

from importlib import import_module

from bpfload.sites.providers.candidate import Candidate, Search

# For each kind of point, the modules to ask in turn. Each is imported only when its turn comes.
PROVIDERS = {
    "code": ("dwarf", "btf"),
    "tracepoint": ("tracepoint",),
    "raw_tp": ("raw_tracepoint",),
    "usdt": ("usdt",),
    "timer": ("timer",),
}


def find_candidates(search: Search) -> list[Candidate]:
    event = search.probe.point.event
    names = PROVIDERS[event.kind if event else "code"]
    answers = (import_module(f"{__package__}.{name}").find(search) for name in names)
    found: list[Candidate] = next(answer for answer in answers if answer is not None)
    return found
