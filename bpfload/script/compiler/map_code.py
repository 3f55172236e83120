"""The statements for each operation on a map.

Where handlers only add to a map, a row's key ends in the map's generation. The reader starts a new
generation in order to clear the map, so no addition is lost to that. See `script/generations`.
"""

from __future__ import annotations

from typing import cast

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import UsageError
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import aggregation, ir
from bpfload.lang.ir import Const, DirectLoad, HelperCall, If, Local, Value, binary
from bpfload.lang.nodes import rewritten
from bpfload.script import shapes
from bpfload.script.compiler import integers, texts
from bpfload.script.compiler.inventory import ADDERS, GENERATIONS, Inventory, MapUse
from bpfload.script.compiler.writer import (
    ZERO,
    Datum,
    StatementWriter,
    Unreached,
    converted,
    words_at,
)
from bpfload.script.maps import Counter, Histogram, Stats
from bpfload.script.shapes import NEVER, Group, Integer, Mismatch, Text, described

ZEROS = "bpfload.zeros"
_ANY, _NOEXIST = Const(0), Const(1)
_ROW = "the update of the row"
_TRY_COUNTER = "; try a Counter, in which a missing key counts as 0"
_ADDITION = "the addition"  # a block in which nothing ends the run, as it may be counted in ADDERS


class MapCode:
    """One entry of a map. `name` is its text, such as `counts[task.pid]`."""

    def __init__(
        self, w: StatementWriter, inventory: Inventory, use: MapUse, key: Datum, name: str
    ) -> None:
        self._w, self._inventory, self._use, self._name = w, inventory, use, name
        inventory.add_key(use, key.shape)
        texts.require_uncut(w, key, name, among=use.key)
        self._given_key = key
        self._key, self.address = converted(key, use.key), ir.MapAddress(MapRef(use.name))

    @property
    def is_counter(self) -> bool:
        return isinstance(self._use.map, Counter)

    def item(self) -> Datum:
        return self.get(integers.number(0) if self.is_counter else None)

    def is_there(self) -> Value:
        self._inventory.note_read(self._use)
        row = self._w.copy(ZERO, f"the row in {self._use.name}")
        with self._w.block():
            self._w.add(ir.Assign(row, self._finding(self._placed_key())))
        return binary("!=", row, 0)

    def get(self, default: Datum | None, *, remove: bool = False) -> Datum:
        """Without a default, a missing key ends the run."""
        w, use = self._w, self._use
        self._inventory.note_read(use)
        w.changes += [self.address] if remove else []
        if default and isinstance(default.shape, Group | Text):
            use.default = default.shape
        try:
            shape = shapes.joined(use.value, default.shape) if default else use.value
        except Mismatch:
            assert default
            cause = f"{use.name} holds {described(use.value)}"
            raise UsageError(f"the default is {described(default.shape)}", cause) from None
        result, done = w.cell(self._name, shape), f"the look-up of {self._name}"
        success = (ir.Leave(done),)
        with w.block(done):
            with w.block(search := f"the search for {self._name}"):
                row, give_up = self._look_up(key := self._placed_key()), (ir.Leave(search),)
                if use.value != NEVER:
                    w.add(self._unless_found(row, give_up))
                    w.put(result, Datum(use.value, words_at(row, shapes.words_in(use.value))))
                    if remove:
                        claim, failure = "another CPU has deleted it first", self._deleting(key)
                        w.add(If(failure, self._name, () if default else give_up, success, claim))
                    else:
                        w.add(*success)
            if default:
                w.put(result, default)
            else:
                w.add(*self._no_such_key())
        return result.datum

    def set(self, value: Datum, *, only_if_new: bool = False) -> None:
        w, use = self._w, self._use
        self._inventory.note_read(use)
        self._inventory.add_value(use, value.shape)
        w.changes.append(self.address)
        with w.block():
            if isinstance(use.value, Integer) and not use.value.is_wide:
                word = integers.as_word(w, value, use.value, use.name)
                value = Datum(use.value, (word, *converted(value, use.value)[1:]))
            self._require_whole_key()
            key = self._placed_key()
            data = w.in_memory(converted(value, use.value) or (ZERO,), f"the value for {use.name}")
            arguments = self.address, key, data, _NOEXIST if only_if_new else _ANY
            failure = ir.extend(
                HelperCall(Helper.map_update_elem, "storing it", arguments), 32, True
            )
            full = self._full()
            if only_if_new:
                full = (self._unless_found(self._finding(key), full),)
            w.add(If(failure, self._name, full, claim="the key was not stored"))

    def delete(self) -> None:
        self._inventory.note_read(self._use)
        self._w.changes.append(self.address)
        with self._w.block():
            deleting = self._deleting(self._placed_key())
            failure = () if self.is_counter else self._no_such_key()  # as with Python's Counter
            self._w.add(If(deleting, self._name, failure, claim="there was no such key"))

    def increase(self, symbol: str, amount: Datum) -> None:
        """Add or subtract atomically."""
        w, use = self._w, self._use
        w.changes.append(self.address)
        if not isinstance(use.map, Counter):
            if use.value == NEVER:
                w.add(*self._no_such_key(_TRY_COUNTER))
                raise Unreached
            if not isinstance(use.value, Integer):
                raise UsageError(f"cannot add to {described(use.value)}")
            use.is_added_to = True
            is_negative = symbol == "-" or integers.bounds(amount).low < 0
            self._inventory.add_value(
                use, shapes.SIGNED if is_negative else Integer(*use.value[:2])
            )
        word = integers.as_word(w, amount, cast(Integer, use.value), use.name)
        if self.is_counter:
            self._require_whole_key()
        with w.block(_ADDITION if use.is_only_added_to else ""), w.block(_ROW):
            key = self._placed_key()
            row = self._row(key) if self.is_counter else self._look_up(key)
            if not self.is_counter:
                w.add(self._unless_found(row, self._no_such_key(_TRY_COUNTER)))
            w.add(ir.AtomicAdd(row, binary(symbol, ZERO, word), self._name))

    def add_sample(self, sample: Datum) -> None:
        """Add a value to a Histogram or a Stats."""
        if integers.bounds(sample).is_bool or integers.bounds(sample).is_mixed:
            sample = integers.plain(sample)
        w, use, shape = self._w, self._use, integers.bounds(sample)
        use.is_added_to = True
        self._inventory.add_value(use, shape)
        signed = cast(Integer, use.value).low < 0
        step = use.map.step if isinstance(use.map, Histogram) else None
        word = integers.as_word(w, sample, cast(Integer, use.value), use.name)
        self._require_whole_key()
        with w.block(_ADDITION), w.block(_ROW):
            value = w.copy(word, "the measured value")
            is_signed_here = signed and shape.low < 0
            bucket = w.copy(aggregation.bucket(value, is_signed_here, step), "the value's bucket")
            row = self._row(self._placed_key(bucket))
            if isinstance(use.map, Stats):
                crowded = *self._full(), ir.Leave(_ROW)
                w.add(*aggregation.add_to_distribution(row, value, bucket, signed, crowded))
            if isinstance(use.map, Stats) or use.has_sum:
                w.add(*aggregation.add_to_sum(row, value, signed))
            w.add(ir.AtomicAdd(row, Const(1), "the row's count"))

    def _require_whole_key(self) -> None:
        texts.require_uncut(self._w, self._given_key, self._name)

    def _placed_key(self, *more: Value) -> Value:
        if self._use.is_only_added_to:
            place = ir.MapAddress(MapValueRef(GENERATIONS, 8 * self._use.number))
            generation = DirectLoad(place, 8, "the map's generation")
            if self._use.short_key:
                both = binary("|", ir.extend(self._key[0], 32, False), binary("<<", generation, 32))
                return self._w.in_memory((both,), f"the key for {self._use.name}")
            more += (generation,)
        return self._w.around_core((*self._key, *more) or (ZERO,), f"the key for {self._use.name}")

    def _finding(self, key: Value) -> HelperCall:
        return HelperCall(Helper.map_lookup_elem, "finding it", (self.address, key))

    def _unless_found(self, row: Value, then: ir.Statements) -> If:
        return If(binary("==", row, 0), self._name, then, claim="there is no such key")

    def _look_up(self, key: Value) -> Local:
        return self._w.copy(self._finding(key), f"the row in {self._use.name}")

    def _deleting(self, key: Value) -> Value:
        return ir.extend(
            HelperCall(Helper.map_delete_elem, "deleting it", (self.address, key)), 32, False
        )

    def _row(self, key: Value) -> Local:
        row, zeros = Local(f"the row in {self._use.name}"), ir.MapAddress(MapValueRef(ZEROS))
        self._w.add(
            *aggregation.find_row(row, self.address, key, zeros, (*self._full(), ir.Leave(_ROW)))
        )
        return row

    def _full(self) -> ir.Statements:
        name = self._use.name
        message = f"updates of {name} found no room; try a larger size=, or --map-size {name}=N"
        return (self._w.counting("full_map", message),)

    def _no_such_key(self, remedy: str = "") -> ir.Statements:
        return self._w.ending(f"{self._use.name} lacked the key of {self._name}{remedy}")


def with_counted_additions(body: ir.Statements) -> ir.Statements:
    """Have a sleepable handler count itself in ADDERS while it adds to a row."""

    def counted(part: object) -> ir.Block | None:
        if not (isinstance(part, ir.Block) and part.name == _ADDITION):
            return None
        adders = Local("this CPU's additions under way")
        arguments = ir.MapAddress(MapRef(ADDERS)), ir.MapAddress(MapValueRef(ZEROS))
        finding = ir.Assign(adders, HelperCall(Helper.map_lookup_elem, "finding them", arguments))
        begin, end = (ir.AtomicAdd(adders, Const(n), adders.name, is_barrier=True) for n in (1, -1))
        return part._replace(body=(finding, If(adders, adders.name, (begin, *part.body, end))))

    return rewritten(body, counted)
