"""Makes a tree of the events of one root's call.

Frames tell what order alone cannot: a call has been unwound once something happens above its frame,
and a tail call has its caller's frame and return address.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from math import inf
from operator import eq, ge

from bpfload.lang.ir import Reg
from bpfload.query.calls import failures
from bpfload.query.calls.costs import EventCosts
from bpfload.query.calls.roles import SiteRole, Step, Trailer
from bpfload.query.calls.syscalls import SyscallNames
from bpfload.query.calls.tree import Ended, TracedCall
from bpfload.query.hits import Hit
from bpfload.sites.callees.search import Callee


class _Running:
    """A call that has begun. One that lies too deep is followed too, but has no `call`."""

    def __init__(self, callee: Callee | None, parent: _Running | None, depth: int) -> None:
        self.callee, self.parent = callee, parent
        self.call: TracedCall | None = None
        self.shown: TracedCall | None = parent.shown if parent else None  # the nearest that has one
        self.levels: dict[str, float] = parent.levels if parent else {}  # of the functions above it
        self.level: float = inf
        if callee and callee.is_chosen:
            self.level = callee.level
        elif callee and callee.name in self.levels:  # recursion uses up no depth
            self.level = self.levels[callee.name]
        elif parent and parent.callee and parent.callee.is_explored:
            self.level = parent.level + 1
        if callee and callee.name not in self.levels and self.level <= depth:
            self.levels = {**self.levels, callee.name: self.level}
        self.copies: dict[Callee, _Running] = {}  # the latest call of each that is inlined in it
        self.frame = self.returns_to = self.start = self.lost = self.throws = 0
        self.spent_ns = 0.0  # on the tree's probes, before this call


class TreeBuilder:
    """`dropped` has the callees that were too hot."""

    def __init__(
        self,
        depth: int,
        costs: EventCosts,
        dropped: Collection[Callee | None],
        syscalls: SyscallNames,
    ) -> None:
        self._depth, self._costs, self._dropped = depth, costs, dropped
        self._syscalls = syscalls
        self._stack: list[_Running] = []
        self._just_left: list[_Running] = []  # tail calls, whose own returns may yet come
        self._calls: list[TracedCall] = []
        self._number = -1
        self._spent_ns = self._latest_ns = 0.0  # on the events before the latest, and on that one
        self._returned_from: int | None = None  # the latest event's frame, if it is a return
        self._lost = self._unplaced = self._throws = self._landings = 0
        self._thrown_at: int | None = None  # the frame of an exception that has not landed

    def add(self, hit: Hit, role: SiteRole, event: Trailer) -> None:
        self.lose_until(event.number - 1)
        self._number, step = event.number, role.step
        self._charge(hit, event.frame if step is Step.RETURN else None)
        if role.callee and (role.callee in self._dropped or role.callee.function in self._dropped):
            return
        if step is Step.ENTRY:
            self._enter(hit, role, event)
        elif step in (Step.RETURN, Step.SYSCALL_RETURN):
            self._return(hit, role, event)
        elif step is Step.INLINED:
            self._pass_inlined(hit, role, event)
        elif step is Step.SYSCALL:
            self._enter_kernel(hit, event)
        else:
            self._see_unwinder(step, event, hit.time_ns)

    def lose_until(self, number: int) -> None:
        """Note that the events up to this one, which have not come, never will."""
        missing = max(number - self._number, 0)
        self._lost, self._unplaced = self._lost + missing, self._unplaced + missing
        self._number += missing
        self._spent_ns += missing * self._costs.call / 2

    def finish(self, ended: Ended, time_ns: int) -> TracedCall:
        """Give the root. `ended` and `time_ns` are for the calls that have not returned."""
        if self._stack and self._stack[-1].shown:
            self._stack[-1].shown.lost_at_end += self._take_lost()
        while self._stack:
            running = self._stack[-1]
            is_throwing = self._thrown_at is not None and ended == "unfinished"
            if running.call and is_throwing:
                running.call.error = failures.EXCEPTION
            # An execve, or a switch to another fiber, may take a root's frame too.
            is_unwound = ended == "unwound" and self._throws > self._stack[0].throws
            self._abandon(time_ns, None if is_unwound else "unfinished")
        for call in self._calls:  # nor does anything show the end of one that comes last
            if call.ended != "return" and call.children and call.children[-1].inlined:
                call.children[-1].ended = "unfinished"
        return self._calls[0]

    def _charge(self, hit: Hit, returns_from: int | None) -> None:
        """An event takes its time early, so most of its cost lies after it."""
        self._spent_ns += self._latest_ns
        self._latest_ns = self._costs.programs
        # One trap ends a tail call and its caller.
        if returns_from is None or returns_from != self._returned_from:
            self._latest_ns += self._costs.traps.get(hit._site_number, 0)
        self._returned_from = returns_from

    def _enter(self, hit: Hit, role: SiteRole, event: Trailer) -> None:
        callee, site = role.callee, hit.place.site
        assert callee
        while (
            site.binary and len(self._stack) > 1 and self._is_over(self._stack[-1], callee, event)
        ):
            self._abandon(hit.time_ns)
        if self._thrown_at is not None and event.frame > self._thrown_at:
            self._thrown_at = None  # it has landed out of sight
        parent, is_direct = self._caller(callee, event) if self._stack else (None, True)
        running = self._begin(callee.name, callee, parent, hit, event)
        running.start = callee.routine.start + (event.ip - site.address if site.binary else 0)
        if running.call:
            running.call.indirect = not (is_direct and (parent is None or parent.call))
        self._stack.append(running)

    def _is_over(self, running: _Running, callee: Callee, event: Trailer) -> bool:
        if running.frame != event.frame or running.callee is None:
            return running.frame < event.frame or running.callee is None
        routine = running.callee.routine
        may_jump = routine.may_end_unseen and routine is not callee.routine
        is_reached = may_jump or callee.routine in routine.tail_callees
        return not (is_reached and running.returns_to == event.returns_to)

    def _caller(self, callee: Callee, event: Trailer) -> tuple[_Running, bool]:
        """Find the running call, or the one inlined in it, that calls. Say if it does so itself."""
        top = self._stack[-1]
        if top.callee is None:
            return top, False
        holders = top.callee.holders_of(callee.routine, event.returns_to - top.start)
        holder = holders[0] if len(set(holders)) == 1 else None
        is_jump = bool(event.ip) and top.frame == event.frame
        is_direct = is_jump or event.returns_to - top.start in top.callee.holders
        # A trampoline of the kernel's may stand in for the return address.
        is_direct |= bool(holders) and not event.ip
        return self._latest(top, holder if is_direct else None), is_direct

    def _latest(self, function: _Running, copy: Callee | None) -> _Running:
        while copy and copy not in function.copies:
            copy = copy.outer
        return function.copies[copy] if copy else function

    def _pass_inlined(self, hit: Hit, role: SiteRole, event: Trailer) -> None:
        """Without rules for unwinding, its event has only the stack pointer for a frame."""
        copy, fits = role.callee, ge if isinstance(role.frame, Reg) else eq
        assert copy
        index = self._find(
            copy.function, lambda frame: role.frame is None or fits(frame, event.frame)
        )
        if index is None:
            return
        self._unwind_to(index + 1, hit.time_ns)
        function = self._stack[index]
        parent = self._latest(function, copy.outer)
        running = function.copies[copy] = self._begin(copy.name, copy, parent, hit, event)
        for inner in [each for each in function.copies if each.outer is copy]:
            del function.copies[inner]
        if running.call:
            running.call.inlined, running.call.ended = True, "return"

    def _enter_kernel(self, hit: Hit, event: Trailer) -> None:
        name = self._syscalls.name(hit.values)
        self._unwind_below(event.frame, hit.time_ns)
        running = self._begin(name, None, self._stack[-1], hit, event)
        assert running.call
        running.call.syscall = True
        running.call._name_arguments = partial(self._syscalls.arguments, name)
        self._stack.append(running)

    def _see_unwinder(self, step: Step, event: Trailer, time_ns: int) -> None:
        if step is Step.LANDING:
            self._throws, self._landings = self._throws + 1, self._landings + 1
        self._unwind_below(event.frame, time_ns)
        if step is Step.THROW:
            # What ends a program for one exception may throw and catch another.
            self._thrown_at = max(event.frame, self._thrown_at or event.frame)
            self._throws += 1
            top = self._stack[-1]
            holders = top.callee.holders.get(event.returns_to - top.start, ()) if top.callee else ()
            for holder in holders:
                _doubt_inlined(self._latest(top, holder))
        elif self._thrown_at is not None and event.frame >= self._thrown_at:
            self._thrown_at = None

    def _begin(
        self, name: str, callee: Callee | None, parent: _Running | None, hit: Hit, event: Trailer
    ) -> _Running:
        running = _Running(callee, parent, self._depth)
        running.frame, running.returns_to = event.frame, event.returns_to
        running.spent_ns, running.lost, running.throws = self._spent_ns, self._lost, self._throws
        if callee is None or running.level <= self._depth:
            call = running.call = running.shown = TracedCall(name, hit, running.shown)
            call.lost_before, call._callee = self._take_lost(), callee
            self._calls.append(call)
        self._just_left = []
        return running

    def _return(self, hit: Hit, role: SiteRole, event: Trailer) -> None:
        is_unplaced = role.frame is None or role.callee is None
        index = self._find(role.callee, lambda frame: is_unplaced or frame == event.frame)
        if index is None:
            late = (r for r in self._just_left if (r.callee, r.frame) == (role.callee, event.frame))
            running = next(late, None)
        else:
            self._just_left = self._stack[index + 1 :]
            self._unwind_to(index + 1, hit.time_ns)
            running = self._stack.pop()
        if running and (call := running.call):
            call.until_ns = call.until_ns if index is None else hit.time_ns
            call.ended, call.duration_ns, call._return = "return", call.until_ns - call.time_ns, hit
            call.probes_ns = min(round(self._spent_ns - running.spent_ns), call.duration_ns)
            call.lost_at_end += self._take_lost()
            call.error, call._failure = role.error_in(hit), role.failure

    def _find(self, callee: Callee | None, fits: Callable[[int], bool]) -> int | None:
        indexes = reversed(range(len(self._stack)))
        return next(
            (n for n in indexes if self._stack[n].callee is callee and fits(self._stack[n].frame)),
            None,
        )

    def _unwind_below(self, frame: int, time_ns: int) -> None:
        while len(self._stack) > 1 and self._stack[-1].frame <= frame:
            self._abandon(time_ns)

    def _unwind_to(self, size: int, time_ns: int) -> None:
        while len(self._stack) > size:
            self._abandon(time_ns)

    def _abandon(self, time_ns: int, ended: Ended | None = None) -> None:
        """End the innermost call, whose return was not seen."""
        running = self._stack.pop()
        _doubt_inlined(running.parent)
        if (call := running.call) is None:
            return
        routine = running.callee.routine if running.callee else None
        # A return may also slip through just as a hot callee's probes are taken away.
        may_hide = routine is None or routine.may_end_unseen or bool(self._dropped)
        is_hidden = may_hide and running.throws == self._throws
        call.ended = ended or (
            "unfinished" if is_hidden or running.lost < self._lost else "unwound"
        )
        call._throws = self._throws - self._landings
        call.until_ns, call.error = (
            time_ns,
            failures.EXCEPTION if call.ended == "unwound" else call.error,
        )
        call.lost_at_end += self._take_lost()

    def _take_lost(self) -> int:
        count, self._unplaced = self._unplaced, 0
        return count


def _doubt_inlined(running: _Running | None) -> None:
    """Nothing shows whether the inlined calls around a callee that did not return have gone on."""
    while running and running.callee and running.callee.outer:
        if running.call:
            running.call.ended = "unfinished"
        running = running.parent
