"""Our own programs, which record a call, keep values for its return, and note its tail calls."""

from __future__ import annotations

from bpfload.asm.refs import MapValueRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir, kept
from bpfload.lang.ir import Assign, Buffer, Const, If, Local, Statements, Value, binary
from bpfload.planner.calls import tables
from bpfload.planner.calls.code import CHAIN, LINK, chain, count, on_map, put, row, word
from bpfload.planner.calls.shelf_code import FINGERPRINT, ShelfCode
from bpfload.planner.calls.tables import CALLERS, KEPT, PENDING, WATCHES, Flag, Pairing, Tenure
from bpfload.sites.code.conditions import FLAGS
from bpfload.sites.code.exits import Passage

_RETURNS_TO, _PASSAGE = Local("the return address"), Local("where the pending call went")
_RECORDING, _JOINING = "recording the call", "joining the pending calls"


class EntryCode(ShelfCode):
    def entry(self, pairing: Pairing, values: kept.Kept) -> Statements:
        """Record a call, and then the values that its return needs."""
        if pairing is not Pairing.CHAIN:
            may_last = (
                pairing is Pairing.URETPROBE and kept.record_size(values) <= tables.LARGEST_LASTING
            )
            key = self._paired_key(pairing, is_return=False)
            return *key, *self._keep(values, may_last=may_last), self._done
        recording = (
            Assign(_RETURNS_TO, self._return_address()),
            If(CHAIN, "whether a call is pending in this frame", self._after_earlier_call()),
            self._take_fingerprint(_RETURNS_TO),
            *self._note_twin(),
            self._stop_unless(self._has(Flag.PROBED), "whether only its tail callers are probed"),
            ir.Block("starting a chain", self._start_chain()),
            *self._note_frames(),
        )
        keeping = (self._key_of_record(LINK, self._shape.birth), *self._keep(values))
        steps = *self._find_chain(), Assign(LINK, Const(0)), ir.Block(_RECORDING, recording)
        return *steps, *(keeping if values else ()), self._done

    def jump(self) -> Statements:
        """Note that the pending call leaves its function, or goes back to its start."""
        note = on_map(Helper.map_update_elem, PENDING, CHAIN, Const(0))
        for_gate, passage = (*self._new_chain(), note, self._done), row("passage")
        taken = binary("&", binary(">>", row("cases"), self._case()), 1)
        return (
            self._find_row(),
            self._stop_unless(taken, "whether the branch is taken"),
            *self._write_key(),
            If(self._has(Flag.GATE), "whether the jump leads back to an entry probe", for_gate),
            Assign(CHAIN, on_map(Helper.map_lookup_elem, PENDING)),
            If(binary("!=", passage, Passage.LOOP), "whether it leaves", self._own_chain()),
            self._stop_unless(CHAIN, "whether a probed call is pending in this frame"),
            put(chain("passage"), passage, "where the call goes, for the next probe"),
            self._stop_if(binary("==", passage, Passage.LOOP), "whether it stays in its function"),
            self._stop_unless(chain("is_direct"), "whether its caller can call no other"),
            *self._key_by_caller(chain("return_address")),
            on_map(Helper.map_update_elem, CALLERS, chain("links").address, Const(0)),
            self._done,
        )

    def mark(self) -> Statements:
        """Note in the running call's record that it has passed here."""
        base: Value = self._sp
        for offset in self._shape.mark_registers:
            base = ir.Choice(binary("==", row("register"), offset), word(ir.CONTEXT, offset), base)
        record, running = Local("the call's record"), word(self._link_at(LINK))
        return (
            self._find_row(),
            *self._write_key(binary("+", base, row("stack"))),
            Assign(CHAIN, on_map(Helper.map_lookup_elem, PENDING)),
            self._stop_unless(CHAIN, "whether a probed call is pending in this frame"),
            Assign(LINK, binary("-", chain("depth"), 1)),
            self._stop_if(binary("!=", running, row("owner")), "whether it is another function's"),
            self._key_of_record(LINK, self._shape.birth),
            Assign(record, on_map(Helper.map_lookup_elem, KEPT)),
            self._stop_unless(record, record.name),
            put(
                word(record, kept.EXIT_OFFSET), row("exit"), "the exit that the call is heading for"
            ),
            self._done,
        )

    def _keep(self, values: kept.Kept, *, may_last: bool = False) -> Statements:
        """An earlier call's record may be there still, and is overwritten even with no room."""
        record = Local("the call's record")
        blank = ir.MapAddress(MapValueRef(WATCHES, self._shape.rows_size))
        find = Assign(record, on_map(Helper.map_lookup_elem, KEPT))
        finding: Statements = on_map(Helper.map_update_elem, KEPT, blank, Const(0)), find
        if may_last:
            made = row("lasting", ir.MapAddress(MapValueRef(WATCHES)))
            lasts = put(self._tenure(record), Tenure.LASTING, "the mark of a record that lasts")
            lasting = count(made, "the records that last"), lasts
            new = If(
                binary("<", made, tables.MAX_LASTING), "whether more records may last", lasting
            )
            again = (
                ir.Clear(record, kept.record_size(values), "what an earlier call has left"),
                If(self._tenure(record), "whether the record lasts", (lasts,)),
            )
            adding = *finding, If(record, record.name, (new,))
            finding = find, If(record, "whether an earlier call has left a record", again, adding)
        last = word(record, self._shape.record_size + tables.RECORD_TAIL - 8)
        filling = (
            put(last, self._shape.process, "the record's process"),
            *kept.writing(values, record),
        )
        return *finding, If(record, "whether the call's record found room", filling)

    def _after_earlier_call(self) -> Statements:
        """Go on with the chain that has just made a tail call, or count its calls as ended."""
        unless_tail_call = If(
            binary("!=", _PASSAGE, Passage.TAIL_CALL),
            "whether the pending call jumped here",
            self._unless_led_here(),
        )
        is_inside = binary("==", _PASSAGE, Passage.INSIDE)
        is_alive = ir.Choice(is_inside, self._has(Flag.NEVER_UNWOUND), Const(0))
        return (
            Assign(_PASSAGE, chain("passage")),
            put(chain("passage"), Passage.INSIDE, "the call, which is now in this function"),
            self._stop_if(binary("==", _PASSAGE, Passage.LOOP), "whether a loop came back here"),
            ir.Block(_JOINING, (unless_tail_call, *self._append(), ir.Leave(_RECORDING))),
            If(
                is_alive,
                "whether only a copy of the stack can explain this",
                (self._note_copying(),),
            ),
            put(chain("passage"), _PASSAGE, "where the call was, for the shelf"),
            *self._displace(),
        )

    def _unless_led_here(self) -> Statements:
        """Leave the joining, unless this is the target of a jump through a pointer."""
        new_call = (ir.Leave(_JOINING),)
        is_elsewhere = binary("!=", chain("return_address"), _RETURNS_TO)
        is_again = binary("==", chain("links"), row("owner"))
        unless_imported = (
            If(binary("!=", _PASSAGE, Passage.IMPORT), "whether it used the PLT", new_call),
            If(self._has(Flag.IMPORTED), "whether the PLT leads to this function", (), new_call),
        )
        return (
            If(binary("==", _PASSAGE, Passage.INSIDE), "whether it was unwound", new_call),
            If(is_elsewhere, "whether this call returns elsewhere than the pending one", new_call),
            If(is_again, "whether the same caller calls this function again", new_call),
            If(chain("is_direct"), "whether its caller can call no other", (), unless_imported),
        )

    def _append(self) -> Statements:
        link = Local("the new link")
        no_room = count(row("unseen"), "the calls that a chain had no room for"), self._done
        return (
            self._stop_unless(self._has(Flag.PROBED), "whether only its tail callers are probed"),
            Assign(LINK, chain("depth")),
            If(binary(">=", LINK, self._shape.longest_chain), "whether the chain is full", no_room),
            put(chain("depth"), binary("+", LINK, 1), "the chain's new length"),
            Assign(link, self._link_at(LINK)),
            *self._write_link(link),
        )

    def _write_link(self, link: Value) -> Statements:
        return (
            put(word(link), row("owner"), "the function's row in the chain"),
            put(word(link, 8), self._function_address(self._ip), "the function's address"),
        )

    def _start_chain(self) -> Statements:
        is_direct = put(chain("is_direct"), 1, "the mark that the caller can call no other")
        no_room = count(row("unrecorded"), "the calls that found no room"), self._done
        is_named = binary("==", self._called_address(), word(chain("links").address, 8))
        stored = on_map(Helper.map_update_elem, PENDING, CHAIN, Const(0))
        displaces = Local("an earlier chain")
        last = word(CHAIN, tables.chain_size(self._shape.longest_chain) - 8)
        return (
            Assign(displaces, binary("!=", CHAIN, 0)),
            *self._new_chain(),
            put(chain("fingerprint"), FINGERPRINT, "the new chain's fingerprint"),
            put(chain("displaces"), displaces, "whether the new chain takes another's place"),
            put(last, self._shape.process, "the new chain's process"),
            put(chain("depth"), 1, "the new chain's length"),
            put(chain("return_address"), _RETURNS_TO, "the new chain's return address"),
            *self._write_link(chain("links").address),
            If(is_named, "whether the caller's instruction names this function", (is_direct,)),
            If(stored, "whether the new chain found room", no_room),
        )

    def _new_chain(self) -> Statements:
        new = Buffer("a new chain", tables.chain_size(self._shape.longest_chain))
        return ir.Allot(new), ir.Clear(new, new.size, "clearing a new chain"), Assign(CHAIN, new)

    def _called_address(self) -> Value:
        """What the instruction before the return address calls by name, or else 0."""
        code = Buffer("the caller's instruction", 8)
        last = word(code, 4, 4)
        if self._arch.name == "x86_64":
            size, is_call = 5, binary("==", word(code, 3, 1), 0xE8)
            distance = ir.extend(last, 32, True)
        else:
            size, is_call = 4, binary("==", binary(">>", last, 26), 0x25)  # bl
            distance = binary("-", binary("*", ir.extend(last, 26, True), 4), 4)
        callee = ir.Choice(is_call, binary("+", distance, _RETURNS_TO), Const(0))
        reading = self._user_bytes(code, binary("-", _RETURNS_TO, size), code.size - size)
        return ir.Computed(reading, callee, "the callee")

    def _case(self) -> Value:
        """The number of the Condition's case that holds now."""
        flags, bits = FLAGS[self._arch.name]
        case: Value = Const(0)
        for place, bit in enumerate(bits.values()):
            flag = binary("&", binary(">>", ir.Reg(flags), bit - place), 1 << place)
            case = binary("|", case, flag)
        for offset in self._shape.tested_registers:
            is_set = binary("!=", binary("&", word(ir.CONTEXT, offset), row("bits")), 0)
            case = ir.Choice(binary("==", row("register"), offset), is_set, case)
        return case
