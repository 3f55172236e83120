"""The providers. Each is a module whose `find(search)` returns candidates, or None to pass."""

from __future__ import annotations

from importlib import import_module

from bpfload.sites.providers.candidate import Candidate, Search

# Each is imported only when its turn comes. The last one takes whatever is left.
PROVIDERS = ("dwarf", "btf")


def find_candidates(search: Search) -> list[Candidate]:
    answers = (import_module(f"{__package__}.{name}").find(search) for name in PROVIDERS)
    found: list[Candidate] = next(answer for answer in answers if answer is not None)
    return found
