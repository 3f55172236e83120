"""How a Python frame stands in a call chain, which holds only addresses.

Each line of a function gets an address that no code can have, and a KSYMBOL record that names it.
So perf shows these frames too, and a recording that is cut short keeps their names.
"""

from __future__ import annotations

from bpfload.perfdata.records import PYTHON_ADDRESSES, Ksymbol
from bpfload.tuples import NamedTuple

_PREFIX, _UNKNOWN_KIND = "py::", 0
_ESCAPES = {"%": "%25", ":": "%3A", "\0": "%00"}


class PythonLine(NamedTuple):
    function: str
    file: str
    number: int | None


def symbol_for(line: PythonLine, index: int) -> Ksymbol:
    function, file = line.function.translate(str.maketrans(_ESCAPES)), line.file.replace("\0", "")
    name = f"{_PREFIX}{function}:{file}:{'' if line.number is None else line.number}"
    return Ksymbol(PYTHON_ADDRESSES[index], PYTHON_ADDRESSES.step, name, _UNKNOWN_KIND)


def line_named(symbol: Ksymbol) -> PythonLine:
    function, _, place = symbol.name.removeprefix(_PREFIX).partition(":")
    file, _, number = place.rpartition(":")
    for character, escape in reversed(_ESCAPES.items()):
        function = function.replace(escape, character)
    return PythonLine(function, file, int(number) if number.isdecimal() else None)
