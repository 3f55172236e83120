"""The statements that tell apart calls with one stack pointer, as fibers that copy stacks have.

A new call in a pending one's place may mean that the old one was unwound, or that its stack was
copied away and will come back. So the old one goes on a shelf, under its fingerprint: its return
address and the registers that a callee must preserve, which are the same at its return.

Two calls with one fingerprint are twins. The newer one is taken to be returning, unless the
program is known to copy stacks, or a part of its callers' frames has turned into a twin's.
"""

from __future__ import annotations

from functools import reduce

from bpfload.asm.refs import MapValueRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.ir import Assign, Buffer, Const, If, Local, Statement, Statements, Value, binary
from bpfload.planner.calls import tables
from bpfload.planner.calls.code import CHAIN, KEY, CallCode, chain, count, on_map, put, row, word
from bpfload.planner.calls.tables import (
    KEPT,
    PENDING,
    SHELF,
    SHELVED_FRAMES,
    SHELVED_RECORDS,
    WATCHES,
    Flag,
)
from bpfload.sites.code.exits import Passage
from bpfload.sites.convention import pushed_by_call

FINGERPRINT = Local("the call's fingerprint")
IS_DISPLACED = Local("whether another call took this one's place")
_SHELVED = Local("the shelved call with this fingerprint")
_PART, _DIGEST = Local("the part of the callers' frames"), Local("the digest of that part")
_MIXER, _BPF_NOEXIST = 0x5BD1E995, 1
_SORTING = "finding the returning call"


class ShelfCode(CallCode):
    def _take_fingerprint(self, return_address: Value) -> Statement:
        registers = map(ir.Reg, self._arch.preserved)
        return Assign(FINGERPRINT, _mixed(return_address, self._shape.birth, *registers))

    def _note_frames(self) -> Statements:
        """Put digests of the callers' frames in the new chain. Only kept values need them."""
        if not self._shape.record_size:
            return ()
        noting = Assign(_DIGEST, self._digest()), put(_stated_digest(), _DIGEST, _DIGEST.name)
        return (
            Assign(CHAIN, on_map(Helper.map_lookup_elem, PENDING)),
            If(CHAIN, CHAIN.name, self._for_each_part(*noting)),
        )

    def _digest(self) -> Value:
        part = Buffer("a part of the callers' frames", tables.DIGESTED_SIZE)
        start = binary("+", self._entry_sp(), pushed_by_call(self._arch))
        reading = self._user_bytes(part, binary("+", binary("*", _PART, part.size), start))
        words = (word(part, at) for at in range(0, part.size, 8))
        return ir.Computed(reading, _mixed(*words, _PART), _DIGEST.name)

    def _for_each_part(self, *body: Statement) -> Statements:
        return (ir.Repeat(_PART, tables.DIGESTS, body),) if self._shape.record_size else ()

    def _note_twin(self) -> Statements:
        twin = put(chain("has_twin", _SHELVED), 1, "the mark that a shelved call has a twin")
        return *_find_shelved(FINGERPRINT), If(_SHELVED, _SHELVED.name, (twin,))

    def _displace(self) -> Statements:
        """Move the pending chain and its records to the shelf, and count its calls as ended."""
        own = chain("fingerprint")
        shelving = (
            _key_by(own),
            on_map(Helper.map_update_elem, SHELF, CHAIN, Const(_BPF_NOEXIST)),
            *self._for_each_part(
                _key_by(binary("+", _stated_digest(), own)),
                on_map(Helper.map_update_elem, SHELVED_FRAMES, CHAIN, Const(0)),  # only keys count
            ),
            *self._move_records(KEPT, self._shape.birth, SHELVED_RECORDS, own),
        )
        is_over = binary("|", word(KEY, 16), chain("passage"))
        return (
            If(is_over, "whether it is a goroutine's, or has left its function", (), shelving),
            self._count_chain(1),
            on_map(Helper.map_delete_elem, PENDING),
        )

    def _note_copying(self) -> Statement:
        return put(self._copies_stacks, 1, "the mark that the program copies stacks")

    @property
    def _copies_stacks(self) -> ir.DirectLoad:
        return row("copies_stacks", ir.MapAddress(MapValueRef(WATCHES)))

    def _own_chain(self) -> Statements:
        """Make CHAIN that of the call that is leaving its function, or else NULL."""
        if not self._shape.reads_memory:
            return (Assign(IS_DISPLACED, Const(0)),)
        stop = (ir.Leave(_SORTING),)
        lose = (Assign(CHAIN, Const(0)), Assign(IS_DISPLACED, Const(1)), *stop)
        changed = (
            _key_by(binary("+", _DIGEST, FINGERPRINT)),
            If(on_map(Helper.map_lookup_elem, SHELVED_FRAMES), "whether it is a twin's", lose),
        )
        same_fingerprint = (
            If(_SHELVED, "whether the call has a twin", (), stop),
            If(self._copies_stacks, "whether the twin may be the one that returns", lose),
            *self._for_each_part(
                Assign(_DIGEST, self._digest()),
                If(binary("!=", _DIGEST, _stated_digest()), "whether it has changed", changed),
            ),
            *stop,
        )
        # Hand-written code need not preserve registers, so a difference alone proves nothing.
        may_be_another = binary("|", chain("displaces"), self._copies_stacks)
        unless_own = (If(may_be_another, "whether the chain may be another call's", lose, stop),)
        fits = binary("==", chain("fingerprint"), FINGERPRINT)
        pending = (
            If(fits, "whether the pending call has this fingerprint", same_fingerprint),
            If(_SHELVED, _SHELVED.name, (), unless_own),
        )
        twins = (
            If(self._has(Flag.OWN), "whether a call ends here", (self._note_copying(),)),
            *lose,
        )
        sorting = (
            If(word(KEY, 16), "whether the call is a goroutine's", stop),
            If(binary("s>", row("stack"), 0), "whether registers are still to be restored", stop),
            self._take_fingerprint(self._returned_to()),
            *_find_shelved(FINGERPRINT),
            If(CHAIN, CHAIN.name, pending),
            If(_SHELVED, _SHELVED.name, (), stop),
            If(self._has(Flag.IN_CALLER | Flag.BORROWED), "whether other calls pass here", lose),
            If(chain("has_twin", _SHELVED), "whether several calls fit", twins),
            self._note_copying(),
            If(CHAIN, CHAIN.name, self._displace()),
            *self._unshelve(),
        )
        return Assign(IS_DISPLACED, Const(0)), ir.Block(_SORTING, sorting)

    def _unshelve(self) -> Statements:
        restoring = (
            on_map(Helper.map_update_elem, PENDING, _SHELVED, Const(0)),
            on_map(Helper.map_delete_elem, SHELF),
        )
        resuming = (
            self._count_chain(-1),
            *self._move_records(SHELVED_RECORDS, FINGERPRINT, KEPT, self._shape.birth),
        )
        return (
            *_find_shelved(FINGERPRINT),  # again, as shelving another may have pushed it out
            If(_SHELVED, _SHELVED.name, restoring),
            Assign(CHAIN, on_map(Helper.map_lookup_elem, PENDING)),
            If(CHAIN, "whether the call is pending again", resuming),
        )

    def _move_records(self, source: str, old: Value, target: str, new: Value) -> Statements:
        """In each map, a record's key ends with its call's place plus `old` or `new`."""
        number, record = Local("a call of the chain"), Local("that call's record")
        there, here = Local("the end of the old keys"), Local("the end of the new keys")
        moving = (
            _key_by(binary("+", here, number)),
            on_map(Helper.map_update_elem, target, record, Const(0)),
            _key_by(binary("+", there, number)),
            on_map(Helper.map_delete_elem, source),
        )
        step = (
            _key_by(binary("+", there, number)),
            Assign(record, on_map(Helper.map_lookup_elem, source)),
            If(record, record.name, moving),
        )
        each = Assign(there, old), Assign(here, new), self._for_each_call(number, step)
        return (ir.Block("moving the records", each),) if self._shape.record_size else ()

    def _count_chain(self, step: int) -> Statement:
        number, owner = Local("a displaced call"), Local("the row of that call's function")
        unwound = count(row("unwound", owner), "the calls that were left without a return", step)
        unseen = count(row("unseen", owner), "the calls that ended out of sight", step)
        is_unwound = binary("==", chain("passage"), Passage.INSIDE)
        counting = (
            Assign(owner, self._row_at(word(self._link_at(number)))),
            If(is_unwound, "whether the call never left its function", (unwound,), (unseen,)),
        )
        return self._for_each_call(number, counting)

    def _for_each_call(self, number: Local, body: Statements) -> Statement:
        name = "going through the chain"
        end = If(binary(">=", number, chain("depth")), name, (ir.Leave(name),))
        return ir.Block(name, (ir.Repeat(number, self._shape.longest_chain, (end, *body)),))


def _stated_digest() -> ir.DirectLoad:
    return word(binary("+", binary("*", _PART, 8), chain("frames").address))


def _key_by(value: Value) -> Statement:
    return put(word(KEY, tables.KEY_SIZE), value, "the last word of the key")


def _find_shelved(fingerprint: Value) -> Statements:
    return _key_by(fingerprint), Assign(_SHELVED, on_map(Helper.map_lookup_elem, SHELF))


def _mixed(*values: Value) -> Value:
    return reduce(lambda digest, value: binary("+", binary("*", digest, _MIXER), value), values)
