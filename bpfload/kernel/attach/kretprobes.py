"""Kretprobes, for the returns that fexit cannot take.

The kernel's default follows about two unfinished calls for each CPU, and before Linux 6.7 does not
say how many it dropped. A definition in tracefs can ask for thousands, and has a count of misses.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property

from bpfload.errors import KernelError
from bpfload.kernel.attach import perf_events
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.link import Link
from bpfload.kernel.attach.uprobes.definitions import Definitions
from bpfload.kernel.attach.uprobes.keeper import Keeper
from bpfload.kernel.host import cpus, tracefs
from bpfload.kernel.host.target import live_target
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import explained
from bpfload.lang.model import listed
from bpfload.objects.hooks import Kprobe

# Unfinished calls: the kernel's limit for one probe, and ours for all, as each takes memory.
MOST_CALLS, _MOST_CALLS_IN_ALL = 4096, 1 << 18
_LINKS_COUNT_SINCE = 0x060700
_CAUSE = "it follows only so many unfinished calls at once"
_NOT_FOR_US = (errno.EPERM, errno.EACCES, errno.EROFS, errno.ENOENT, errno.ENODEV)


class Kretprobes:
    """Those of one session, which has `count` of them."""

    def __init__(self, count: int) -> None:
        self._calls = max(min(MOST_CALLS, _MOST_CALLS_IN_ALL // count), 2 * len(cpus.possible()))
        self._names: dict[Link, str] = {}
        self._owned = ExitStack()

    def link(self, program: int, point: Kprobe) -> Link:
        if not self._started:
            return perf_events.kprobe(program, point)
        with (
            explained(f"cannot attach to {point}", perf_events.KPROBE_HINTS),
            self._started[0].defined_return(point, self._calls) as (name, event),
        ):
            link = perf_events.defined_kretprobe(program, event, point)
        self._names[link] = name
        return link

    def gaps(self, links: Iterable[Link]) -> Iterator[Gap]:
        """What the kernel has dropped at these links, which may be multi links too."""
        lines = tracefs.read("kprobe_profile").splitlines() if self._names else []
        profile = {name: int(missed) for name, _, missed in map(str.split, lines)}
        links_count, uncounted = live_target().version() >= _LINKS_COUNT_SINCE, []
        for link in links:
            count = profile.get(self._names.get(link, ""))
            if count is None and links_count and not link.closed:
                count = bpf.kprobe_misses(link.fileno())
            if count:
                what = f"the kernel missed {count} hits of {link.what}, of any process"
                yield Gap("missed_hits", f"{what}: {_CAUSE}", count)
            elif count is None and not links_count:
                uncounted.append(link.what)
        if uncounted:
            what = f"the kernel may have missed hits of {listed(uncounted)}"
            yield Gap("missed_hits", f"{what}: {_CAUSE}, and does not say how many it drops")

    def outlast(self) -> None:
        """The links have been pinned."""
        if self._names and self._started:
            with explained("cannot keep the kretprobes"):
                ids = [bpf.link_id(link.fileno()) for link in self._names if not link.closed]
                self._started[1].ask("outlast", ids)

    def close(self) -> None:
        """Call it once the links are closed. The keeper removes what is still in use."""
        with self._owned, suppress(OSError):
            if self._names and self._started:
                self._started[0].remove_own()

    @cached_property
    def _started(self) -> tuple[Definitions, Keeper] | None:
        try:
            with explained("cannot open kprobe_events in tracefs"):
                definitions = self._owned.enter_context(closing(Definitions("kprobe_events")))
        except KernelError as error:
            if error.errno not in _NOT_FOR_US:
                raise
            return None
        with explained("cannot start the keeper of the kretprobes"):
            definitions.remove_abandoned()
            return definitions, self._owned.enter_context(closing(Keeper(definitions, None)))
