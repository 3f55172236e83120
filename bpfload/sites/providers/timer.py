"""The provider for timers. One interrupts each CPU, and sees whichever task is running there."""

from __future__ import annotations

from bpfload.errors import ResolveError
from bpfload.lang.access import Object
from bpfload.lang.model import Site
from bpfload.lang.syntax import Name
from bpfload.sites.kernel_globals import kernel_global
from bpfload.sites.providers.candidate import Candidate, Search


def find(search: Search) -> list[Candidate]:
    event = search.probe.point.event
    return [TimerCandidate(search.target, Site(str(event), 0, event=event))]


class TimerCandidate(Candidate):
    def lookup(self, name: Name) -> Object:
        if name.text.startswith("@"):
            return kernel_global(self._target, self._target.btf(), name.text[1:])
        what, cause = f"no variable {name.text!r} at {self._site}", "a timer may interrupt any code"
        remedy = "--by '$stack' or '$kstack', a register, or a task's value such as $comm"
        raise ResolveError(what, cause, remedy)
