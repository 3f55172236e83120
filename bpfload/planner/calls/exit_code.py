"""The statements in front of a user's program, which decide whether a hit is one, and whose."""

from __future__ import annotations

from collections.abc import Mapping

from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir, kept
from bpfload.lang.ir import Assign, Const, If, Local, Statements, Value, binary
from bpfload.planner.calls import code
from bpfload.planner.calls.code import CHAIN, LINK, chain, count, on_map, put, row, word
from bpfload.planner.calls.shelf_code import IS_DISPLACED, ShelfCode
from bpfload.planner.calls.tables import CALLERS, KEPT, PENDING, Flag, Pairing, Tenure
from bpfload.sites.code.exits import Passage
from bpfload.sites.convention import pushed_by_call

# Where on its stack the program finds what it asks for: "cookie", "function", "ip", "sp", "record".
Answers = Mapping[str, int]

_OWNER = Local("the row of the function whose call ends")
_HAND_OVER = ir.Pass((ir.CONTEXT,), ("ctx, for the program",))


class ExitCode(ShelfCode):
    def gate(self, answers: Answers) -> Statements:
        """Fall through at an entry, unless a loop has led back to it."""
        no_note = on_map(Helper.map_delete_elem, PENDING)
        return (
            self._find_row(),
            *self._write_key(),
            self._stop_unless(no_note, "whether a jump back here has left a note"),
            *_answer(answers, "cookie", row("cookie")),
            _HAND_OVER,
        )

    def paired(self, answers: Answers, pairing: Pairing) -> Statements:
        """Find the record of a call whose return the kernel has found."""
        return (
            *self._paired_key(pairing, is_return=True),
            *_answer(answers, "cookie", row("cookie")),
            *self._find_record(answers, code.ROW),
            _HAND_OVER,
        )

    def exit(self, answers: Answers) -> Statements:
        """Take one call off the chain and fall through, or return if none ends here."""
        returned_to = ir.Choice(CHAIN, chain("return_address"), self._returned_to())
        after_return = binary("+", self._entry_sp(), pushed_by_call(self._arch))
        pending = *self._unless_its_end(), *self._pop(answers)
        with_record = self._key_of_record(LINK, self._shape.birth), *self._find_record(answers)
        keeping = (
            *_answer(answers, "record", Const(0)),
            If(self._has(Flag.KEEPS, _OWNER), "whether its entry keeps values", with_record),
        )
        return (
            *self._find_chain(),
            *self._own_chain(),
            *_answer(answers, "sp", after_return),
            *_answer(answers, "ip", returned_to),
            Assign(_OWNER, code.ROW),
            Assign(LINK, Const(-1)),
            If(CHAIN, "whether a call is pending here", pending, self._unrecorded_call(answers)),
            *_answer(answers, "cookie", row("cookie", _OWNER)),
            *(keeping if "record" in answers else ()),
            _HAND_OVER,
        )

    def _find_record(self, answers: Answers, owner: Value = _OWNER) -> Statements:
        """The record ends with its key, by which it is deleted once the program has run."""
        record, size = Local("the call's record"), self._shape.record_size
        key = tuple(
            put(word(record, size + at), word(code.KEY, at), "the record's copy of its key")
            for at in range(0, code.KEY.size, 8)
        )
        finish: Statements = (kept.stopping_clock(record),) if self._shape.is_timed else ()
        forget = put(word(record, kept.EXIT_OFFSET), kept.NO_EXIT, "an exit that may be another's")
        if self._shape.mark_registers:
            finish += (
                If(self._copies_stacks, "whether a mark may have mistaken the call", (forget,)),
            )
        lacking = count(row("unentered", owner), "the returns without values from their entry")
        is_idle = binary("==", self._tenure(record), Tenure.IDLE)
        unless_idle = If(
            is_idle, "whether an earlier call has left it", (Assign(record, Const(0)),)
        )
        return (
            Assign(record, on_map(Helper.map_lookup_elem, KEPT)),
            If(record, record.name, (unless_idle,)),
            *_answer(answers, "record", record),
            If(record, "whether the call's entry left a record", (*finish, *key), (lacking,)),
        )

    def _unrecorded_call(self, answers: Answers) -> Statements:
        """It started before we did, or before a fork, or it found no room."""
        probe = ir.FUNCTION if self._shape.knows_site else self._ip
        recorded = count(row("unrecorded", _OWNER), "the calls without a record or a return", -1)
        unwound = count(row("unwound", _OWNER), "the unwound calls, which its record will join", -1)
        is_elsewhere = binary("|", self._has(Flag.MOVED), IS_DISPLACED)
        own = (
            self._stop_unless(self._has(Flag.OWN), "whether only one function's calls end here"),
            *_answer(answers, "function", self._function_address(probe)),
            Assign(_OWNER, self._row_at(row("owner"))),
            If(is_elsewhere, "whether its chain is elsewhere", (unwound,), (recorded,)),
        )
        if not self._shape.reads_memory:
            return own
        callee = Local("what the caller is known to call")
        inherited = (
            *self._key_by_caller(self._returned_to()),
            Assign(callee, on_map(Helper.map_lookup_elem, CALLERS)),
            self._stop_unless(callee, "whether the caller calls a probed function"),
            *self._take(callee, answers),
            recorded,
        )
        return (If(self._has(Flag.SHARED), "whether a tail call may end here", inherited, own),)

    def _unless_its_end(self) -> Statements:
        passage = chain("passage")
        is_elsewhere = binary("!=", chain("return_address"), self._ip)
        in_caller = (
            self._stop_if(binary("==", passage, Passage.INSIDE), "whether the call was unwound"),
            self._stop_if(is_elsewhere, "whether it is an earlier call from elsewhere"),
        )
        borrowed = self._stop_if(binary("!=", passage, Passage.INSIDE), "whether it has left")
        return (
            If(self._has(Flag.IN_CALLER), "whether this probe is in a caller", in_caller),
            If(self._has(Flag.BORROWED), "whether other calls end here too", (borrowed,)),
        )

    def _pop(self, answers: Answers) -> Statements:
        """Take the last call off the chain.

        An exit has a probe for each call that can end there. They run in no certain order, so the
        chain counts them, and the last one removes it.
        """
        link, visits = Local("the call's link"), chain("visits")
        is_taken = binary("<", LINK, self._shape.longest_chain)
        taking = (
            put(chain("depth"), LINK, "the chain's length, less this call"),
            Assign(link, self._link_at(LINK)),
            *self._take(link, answers),
        )
        removal = on_map(Helper.map_delete_elem, PENDING)
        last_visit = (
            put(chain("visits"), 0, "the count of probes, which the next exit starts anew"),
            put(chain("passage"), Passage.POINTER, "what is left, which only its caller sees"),
            If(binary("==", chain("depth"), 0), "whether the chain is empty", (removal,)),
        )
        is_last = binary(">=", visits, row("calls"))
        return (
            Assign(LINK, binary("-", chain("depth"), 1)),
            If(is_taken, "whether the other probes here have left a call", taking),
            put(chain("visits"), binary("+", visits, 1), "the count of probes here that have run"),
            If(is_last, "whether this is the last probe here", last_visit),
            If(is_taken, "whether this probe has taken a call", (), (self._done,)),
        )

    def _take(self, link: Value, answers: Answers) -> Statements:
        owner = Assign(_OWNER, self._row_at(word(link)))
        return owner, *_answer(answers, "function", word(link, 8))


def _answer(answers: Answers, name: str, value: Value) -> Statements:
    what = f"the {name} of the call, which the program will ask for"
    return (put(word(ir.FRAME, answers[name]), value, what),) if name in answers else ()
