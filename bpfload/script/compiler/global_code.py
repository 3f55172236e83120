"""The statements for each operation on a global number. It has one word, so no CPU sees half."""

from __future__ import annotations

from bpfload.asm.refs import MapValueRef
from bpfload.lang import ir
from bpfload.script.compiler import integers
from bpfload.script.compiler.inventory import VARIABLES, GlobalUse, Inventory
from bpfload.script.compiler.writer import ZERO, Datum, StatementWriter
from bpfload.script.shapes import LEAST, MOST, Integer


class GlobalCode:
    def __init__(self, w: StatementWriter, inventory: Inventory, use: GlobalUse) -> None:
        self._w, self._inventory, self._use = w, inventory, use
        self.address = ir.MapAddress(MapValueRef(VARIABLES, 8 * use.number))

    def get(self) -> Datum:
        return self._w.snapshot(
            Datum(self._use.shape, (ir.DirectLoad(self.address),)), self._use.name
        )

    def set(self, value: Datum) -> None:
        use = self._use
        self._inventory.add_to_global(use, integers.bounds(value))
        self._w.changes.append(self.address)
        word = integers.as_word(self._w, value, use.shape, use.name)
        self._w.add(ir.Store(self.address, 8, word, use.name))

    def increase(self, symbol: str, amount: Datum) -> None:
        """Add or subtract atomically."""
        use, may_fall = self._use, symbol == "-" or integers.bounds(amount).low < 0
        self._inventory.add_to_global(use, Integer(LEAST if may_fall else 0, MOST))
        self._w.changes.append(self.address)
        word = integers.as_word(self._w, amount, use.shape, use.name)
        self._w.add(ir.AtomicAdd(self.address, ir.binary(symbol, ZERO, word), use.name))
