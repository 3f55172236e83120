from collections.abc import Callable
from typing import Any

# native/atomic.c
def add_atomically(address: int, amount: int, /) -> None: ...

# native/btf_index.c
def btf_index(types: bytes, layout: bytes, /) -> tuple[bytes, bytes, int]: ...

# native/form.c
class Form:
    def __new__(cls, steps: tuple[tuple[Any, ...], ...], /) -> Form: ...

def write_rows(
    records: list[Any],
    forms: dict[int, Form | None],
    number_offset: int,
    otherwise: Callable[[Any], str],
    make: Callable[[bytes], Any] | None = None,
    /,
) -> str: ...

# native/record.c
class Field:
    def __new__(cls, owner: type, offset: int, size: int, code: str, /) -> Field: ...
    def __call__(self, data: bytes, /) -> Any: ...

class Records:
    def __new__(cls, record_class: type, items: list[bytes], /) -> Records: ...
    def __iter__(self) -> Records: ...
    def __next__(self) -> Any: ...

# native/references.c
def find_references(
    segments: tuple[tuple[int, bytes, bool], ...],
    code: tuple[int, int],
    image: tuple[int, int],
    is_x86: bool,
    is_fixed: bool,
    /,
) -> tuple[bytes, bytes, bytes]: ...

# native/ring.c
class Ring:
    lost: int
    shortest: int
    longest: int
    def __new__(cls, fd: int, size: int, is_perf: bool, /) -> Ring: ...
    def take(self, limit: int, pad_to: int, spool: Ring = ..., /) -> list[bytes]: ...
    def take_timed(self, pad_to: int, until: int, /) -> tuple[list[bytes], bytes]: ...
    def take_packed(self, limit: int, size: int, spool: Ring = ..., /) -> bytes: ...
    def take_raw(self) -> bytes: ...
    def relay(self, spool: Ring, fd: int, ready: int, stop: int, nap_ns: int, /) -> None: ...
    def pending(self) -> int: ...
    def close(self) -> None: ...

# native/dwarf_lines.c
def dwarf_lines(program: bytes, header: tuple[int, int, int, int, int, bytes], /) -> bytes: ...

# native/dwarf_scan.c
_DwarfUnit = tuple[bytes, int, bytes, int, int, int, int]

def dwarf_outline(unit: _DwarfUnit, /) -> bytes: ...
def dwarf_names(
    unit: _DwarfUnit,
    wanted: tuple[bytes, bytes, bytes, int],
    strings: bytes,
    alternate_strings: bytes,
    string_offsets: bytes,
    string_offsets_base: int,
    unit_offset: int,
    /,
) -> bytes: ...

# native/trace.c
class TraceFormatter:
    lost: int
    calls_left: int
    latest: int
    def __new__(
        cls,
        tables: tuple[bytes, bytes, bytes, bytes, int, int],
        style: int,
        *,
        utf8: bool = False,
        colour: bool = False,
        timeline: bool = False,
        filtered: bool = False,
        absolute_time: bool = False,
        max_calls: int = 0,
        stack_writer: Callable[[int, int, bytes], bytes] | None = None,
    ) -> TraceFormatter: ...
    def feed(self, records: list[bytes], /) -> tuple[bytes, bytes]: ...
    def found(self, entry: bytes, /) -> None: ...
    def idle(self, now: int, lost: int, patience: int, /) -> tuple[bytes, bytes]: ...
    def finish(self, now: int, lost: int, /) -> tuple[bytes, bytes]: ...

# native/unwind.c
def walk_stack(
    steps: dict[int, Any],
    find_step: Callable[[int], Any],
    code_mask: int,
    registers: list[int],
    stack: bytes,
    /,
) -> tuple[int, bytes, bytes]: ...
def unwind_samples(
    steps: dict[int, Any],
    find_step: Callable[[int], Any],
    code_mask: int,
    places: tuple[int, ...],
    data: bytes,
    span: tuple[int, int],
    event_id: int,
    full_size: int,
    /,
) -> tuple[bytes, int, int, int]: ...
def end_of_run(data: bytes, start: int, until: int, /) -> int: ...
