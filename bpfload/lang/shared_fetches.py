"""Lets the sites of one probe share a fetch, so that a glob's thousands are not each checked anew.

The checker learns of a site only by asking its Names. Where those give the same answers, an
argument comes to the same fetch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, cast

from bpfload.errors import BpfError
from bpfload.lang.access import Object
from bpfload.lang.model import Fetch
from bpfload.lang.naming import Names
from bpfload.lang.syntax import Name


class SharedFetches:
    def __init__(self) -> None:
        # By request, then by the names that were looked up for it, then by what they stood for.
        self._known: dict[Hashable, dict[tuple[Name, ...], dict[tuple[Object, ...], Fetch]]] = {}

    def fetch(self, request: Hashable, names: Names, check: Callable[[Names], Fetch]) -> Fetch:
        """Give what `check` makes of these names. `request` is all else that it depends on."""
        known = self._known.setdefault(request, {})
        for asked, by_answers in known.items():
            try:
                answers = tuple(map(names.lookup, asked))
            except BpfError:
                continue
            if fetch := by_answers.get(answers):
                return fetch
        witness = _Witness(names)
        fetch = check(cast(Names, witness))
        if witness.has_seen_all and not fetch.errors:
            known.setdefault((*witness.answers,), {})[(*witness.answers.values(),)] = fetch
        return fetch


class _Witness:
    """Passes a checker's questions on to a site's names, and notes the answers to its look-ups."""

    def __init__(self, names: Names) -> None:
        self._names, self.arch, self.user = names, names.arch, names.user
        self.answers: dict[Name, Object] = {}
        self.has_seen_all = True  # those answers are all that the checker has learned

    def lookup(self, name: Name) -> Object:
        try:
            found = self.answers[name] = self._names.lookup(name)
        except BpfError:
            self.has_seen_all = False
            raise
        return found

    def __getattr__(self, question: str) -> Any:
        self.has_seen_all = False
        return getattr(self._names, question)
