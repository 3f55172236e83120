"""The statements at a tree's sites, which send a hit only inside the call of a root.

The map of roots has a row for each thread or goroutine that is in such a call. Only that thread
touches its row. Stacks grow downward, so a callee's frame is never above its root's.
"""

from __future__ import annotations

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, ir
from bpfload.lang.conditions import only_if
from bpfload.lang.ir import Assign, Buffer, Const, If, Local, Statements, Value, binary
from bpfload.planner.calls.code import count, put, word
from bpfload.query.aggregates import COUNT_LOSS, UNDECIDED
from bpfload.query.calls import roles
from bpfload.query.calls.roles import Outcome, SiteRole, Step
from bpfload.query.code import SITE, send
from bpfload.query.layout import HitLayout
from bpfload.query.request import BoundSite
from bpfload.target import Target
from bpfload.tuples import NamedTuple

_EVENT, _CONDITION, _CHECK = "this event", "the root's condition", "the look at the root's frame"
_IGNORE = ir.Leave(_EVENT)
_KEY, _ROOT = Buffer("the thread's key", 16), Local("the thread's root")
_FRAME, _TOP = Local("the call's frame"), Local("the top of the goroutine's stack")
_OUTCOME, _HEAT = Local("what the event means for its tree"), Local("the callee's heat")
_BEGAN, _NUMBER = Buffer("the tree's start", 8), Buffer("the event's number", 8)
_OPENING = "opening a tree"
_UNWOUND = Assign(_OUTCOME, Const(Outcome.UNWOUND)), ir.Leave(_CHECK)
_TASK_IDS = ir.HelperCall(Helper.get_current_pid_tgid, "the ids of the running task")


class Threading(NamedTuple):
    """How one site tells whose call it sees."""

    in_kernel: bool
    goroutine: Value | None = None  # the address of Go's `g`
    interrupt: Value = Const(0)  # in the kernel, it differs inside an interrupt
    execs: Value | None = None  # in a program, it changes with each execve


def _root(field: str, base: Value = _ROOT) -> ir.DirectLoad:
    return word(base, 8 * roles.ROOT_FIELDS.index(field))


def _heat(field: str) -> ir.DirectLoad:
    return word(_HEAT, 8 * roles.HEAT_FIELDS.index(field))


def _tally(field: str) -> ir.DirectLoad:
    return word(ir.MapAddress(MapValueRef(roles.TALLIES, 8 * roles.TALLY_FIELDS.index(field))))


def _on_map(helper: Helper, name: str, *arguments: Value) -> ir.HelperCall:
    return ir.HelperCall(
        helper, f"{helper.name} in {name}", (ir.MapAddress(MapRef(name)), *arguments)
    )


def _ignore_if(condition: Value, what: str) -> If:
    return If(condition, what, (_IGNORE,))


_FORGET_ROOT = _on_map(Helper.map_delete_elem, roles.ROOTS, _KEY)
_NOTE_LOSS = _on_map(Helper.map_update_elem, roles.LOSSES, _BEGAN, _NUMBER, Const(0))


class TreeCode:
    """`reenters` says that tail calls can lead from a root to this one."""

    def __init__(
        self, role: SiteRole, threading: Threading, target: Target, reenters: bool
    ) -> None:
        self._role, self._threading, self._target = role, threading, target
        self._reenters = reenters
        # Elsewhere the return address starts in a register.
        self._has_slot = target.arch.name == "x86_64" and not threading.in_kernel

    def statements(self, place: BoundSite, layout: HitLayout) -> ir.Block:
        role, find = self._role, self._find_root()
        if role.step is Step.JUMPED_TO:
            return ir.Block(_EVENT, self._unless_hot())
        if not role.is_of_root:
            inside = *find, _ignore_if(binary("==", _ROOT, 0), "whether no root is running")
            # Outside a root, a uprobe costs the program as much as inside.
            cooled = self._unless_hot()
            steps = (*inside, *cooled) if self._threading.in_kernel else (*cooled, *inside)
            steps += self._check_frame()
        elif role.step is Step.ENTRY:
            steps = *find, *self._enter_root(place)
        else:
            steps = *find, *self._leave_root(place)
        return ir.Block(_EVENT, (*steps, *self._send(place, layout)))

    def _find_root(self) -> Statements:
        threading, frame = self._threading, self._role.frame or Const(0)
        return (
            Assign(_OUTCOME, Const(0)),
            Assign(_FRAME, ir.otherwise(frame, Const(0)) if ir.can_fail(frame) else frame),
            ir.Allot(_KEY),
            put(
                word(_KEY), ir.CURRENT_TASK if threading.in_kernel else _TASK_IDS, "the key's task"
            ),
            put(word(_KEY, 8), threading.interrupt, "the key's interrupt or goroutine"),
            *(self._by_goroutine(threading.goroutine) if threading.goroutine else ()),
            Assign(_ROOT, _on_map(Helper.map_lookup_elem, roles.ROOTS, _KEY)),
        )

    def _by_goroutine(self, goroutine: Value) -> Statements:
        """Go moves stacks, so frames count from their tops. A `g` starts with the bounds."""
        low, high = Local("the stack's bottom"), Local("the stack's top")
        keying = (
            put(word(_KEY, 0, 4), 0, "no thread in a goroutine's key"),
            put(word(_KEY, 8), goroutine, "the key's goroutine"),
            Assign(_TOP, high),
            Assign(_FRAME, binary("-", _FRAME, high)),
        )
        is_inside = binary("<=", binary("-", _FRAME, low), binary("-", high, low))
        reading = (
            Assign(low, ir.Load(goroutine, 8, True)),
            Assign(high, ir.Load(binary("+", goroutine, 8), 8, True)),
            If(is_inside, "whether the frame is on a goroutine's stack", keying),
        )
        return Assign(_TOP, Const(0)), ir.Try(reading)

    def _unless_hot(self) -> Statements:
        """Count a callee's calls, and look at the clock once they are many."""
        step = self._role.step
        if step in (Step.SYSCALL, Step.SYSCALL_RETURN):
            return ()
        index, entry = Buffer("the callee's number", 8), binary("-", SITE, step is Step.RETURN)
        find = (
            ir.Allot(index),
            put(word(index), entry, index.name),
            Assign(_HEAT, _on_map(Helper.map_lookup_elem, roles.HEAT, index)),
        )
        is_quick = binary("<", binary("-", builtins.TIME, _heat("since")), roles.HOT_NS)
        roots = binary("-", _tally("roots"), _heat("roots"))
        is_dense = binary("<", roots, roles.HOT_CALLS // roles.HOT_RATIO)
        drop = (
            put(_heat("is_hot"), 1, "the mark of a hot callee"),
            count(_tally("hot"), "the hot callees"),
        )
        judge = (
            If(binary("&", is_quick, is_dense), "whether the callee swamps the rest", drop),
            put(_heat("calls"), 0, "the callee's count, which starts anew"),
        )
        start = (
            put(_heat("since"), builtins.TIME, "the start of the callee's count"),
            put(_heat("roots"), _tally("roots"), "the root's calls until then"),
        )
        counting = (
            If(_heat("calls"), "whether the callee's count has begun", (), start),
            count(_heat("calls"), "the callee's calls"),
            If(binary(">", _heat("calls"), roles.HOT_CALLS), "whether they are many", judge),
        )
        checks = (
            *(() if step is Step.RETURN else counting),
            _ignore_if(_heat("is_hot"), "whether the callee has been dropped"),
        )
        return (ir.Block("the callee's heat", (*find, If(_HEAT, _HEAT.name, checks))),)

    def _check_frame(self) -> Statements:
        """Find out whether an exception or a long jump has left the root."""
        step, above = self._role.step, binary("s>", _FRAME, _root("frame"))
        if self._threading.in_kernel or self._role.frame is None:
            return ()
        steps: Statements
        if step is Step.LANDING:
            is_over = binary("s>=", _FRAME, _root("frame"))
            steps = If(is_over, "whether it lands outside the root", _UNWOUND), *self._slot()
        elif self._has_slot:
            # A fiber or a signal handler may have a stack of its own, while the root lives on.
            steps = *self._slot(), _ignore_if(above, "whether it is on another stack")
        else:
            steps = (If(above, "whether it is outside the root's frame", _UNWOUND),)
        return (ir.Block(_CHECK, (*self._same_program(), *steps)),)

    def _same_program(self) -> Statements:
        """After an execve the thread has another stack, whose frames say nothing of the root."""
        if (execs := self._threading.execs) is None:
            return ()
        return (
            If(binary("!=", execs, _root("execs")), "whether an execve came between", _UNWOUND),
        )

    def _slot(self) -> Statements:
        """The root's return address stays in place while it runs."""
        if not self._has_slot:
            return ()
        frame = binary("+", _root("frame"), _TOP) if self._threading.goroutine else _root("frame")
        is_changed = binary("!=", ir.Load(binary("-", frame, 8), 8, True), _root("returns_to"))
        return (ir.Try((If(is_changed, "whether the root's return address is gone", _UNWOUND),)),)

    def _enter_root(self, place: BoundSite) -> Statements:
        """Open a tree, unless this call is nested in the running root's."""
        new = Buffer("a new root", 8 * len(roles.ROOT_FIELDS))
        execs = self._threading.execs or Const(0)
        values = builtins.TIME, Const(-1), _FRAME, self._returns_to(), Const(1), execs
        fields = zip(roles.ROOT_FIELDS, values, strict=True)
        opening = (
            If(_ROOT, "whether a root seems to be running", (self._unless_nested(),)),
            count(_tally("roots"), "the root's calls"),
            *(self._unless_rejected(place) if place.site.condition else ()),
            ir.Allot(new),
            *(put(_root(field, new), value, f"the root's {field}") for field, value in fields),
            _on_map(Helper.map_update_elem, roles.ROOTS, _KEY, new, Const(0)),
            Assign(_OUTCOME, binary("|", _OUTCOME, Outcome.OPENS)),
        )
        found = Assign(_ROOT, _on_map(Helper.map_lookup_elem, roles.ROOTS, _KEY))
        no_room = If(_ROOT, "whether the root found room", (), (COUNT_LOSS, _IGNORE))
        return ir.Block(_OPENING, opening), found, no_room

    def _unless_nested(self) -> ir.Block:
        """Where frames cannot tell the outermost return from a nested one, they are counted."""
        nested = ir.Leave(_OPENING)
        counted = count(_root("pending"), "the root's calls that must return"), nested
        deeper = counted if self._threading.in_kernel else (nested,)
        beside = counted if self._reenters else _UNWOUND
        steps = (
            *self._same_program(),
            *self._slot(),
            If(binary("s<", _FRAME, _root("frame")), "whether the root calls itself", deeper),
            If(binary("==", _FRAME, _root("frame")), "whether it has the root's frame", beside),
        )
        return ir.Block(_CHECK, steps)

    def _unless_rejected(self, place: BoundSite) -> Statements:
        test = only_if(place.site.condition, ir.Leave(_CONDITION), UNDECIDED)
        accepting = ir.Block(_CONDITION, (*test, ir.Leave("rejecting the call")))
        return (ir.Block("rejecting the call", (accepting, _FORGET_ROOT, _IGNORE)),)

    def _leave_root(self, place: BoundSite) -> Statements:
        test = only_if(place.site.condition, ir.Leave(_CONDITION), UNDECIDED)
        holds = *test, Assign(_OUTCOME, Const(Outcome.CLOSES))
        closing = (
            Assign(_OUTCOME, Const(Outcome.CLOSES | Outcome.REJECTED)),
            ir.Block(_CONDITION, holds),
        )
        returning = (
            count(_root("pending"), "the root's calls that must return", -1),
            If(_root("pending"), "whether the tree goes on", (), closing),
        )
        inside = _ignore_if(binary("==", _ROOT, 0), "whether no root is running")
        if self._threading.in_kernel:
            return inside, *returning
        is_same = binary("==", _FRAME, _root("frame"))
        return inside, If(
            is_same, "whether the root itself returns", returning, self._check_frame()
        )

    def _returns_to(self) -> Value:
        return ir.otherwise(self._role.returns_to, Const(0)) if self._role.returns_to else Const(0)

    def _send(self, place: BoundSite, layout: HitLayout) -> Statements:
        """The row is read first, as the kernel may give a deleted one to another thread."""
        role, ends = self._role, binary("&", _OUTCOME, Outcome.CLOSES | Outcome.UNWOUND)
        lost: Statements = COUNT_LOSS, _NOTE_LOSS, _IGNORE
        ending: Statements = (If(ends, "whether the tree ends", (_FORGET_ROOT,)),)
        if role.is_of_root and role.step is Step.ENTRY:
            opens = binary("&", _OUTCOME, Outcome.OPENS)
            lost, ending = (If(opens, "whether a tree loses its root", (_FORGET_ROOT,)), *lost), ()
        is_full = binary(">", ir.Choice(ends, Const(0), word(_NUMBER)), roles.MAX_EVENTS)
        oversized = count(_tally("oversized"), "the events beyond a tree's limit")
        has_ip = role.returns_to is not None and not self._threading.in_kernel
        ip = ir.Reg(self._target.arch.instruction_pointer) if has_ip else Const(0)
        trailer = word(_KEY), word(_KEY, 8), word(_BEGAN), word(_NUMBER), _OUTCOME, _FRAME
        return (
            ir.Allot(_BEGAN),
            ir.Allot(_NUMBER),
            put(word(_BEGAN), _root("began"), _BEGAN.name),
            put(word(_NUMBER), binary("+", _root("number"), 1), _NUMBER.name),
            put(_root("number"), word(_NUMBER), "the number of the tree's last event"),
            *ending,
            If(is_full, "whether the tree is full", (oversized, *lost)),
            *send(place, layout, self._target, (*trailer, self._returns_to(), ip), lost),
        )
