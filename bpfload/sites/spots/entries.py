"""From a function's name or an address to the spots in the code that it means."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from bpfload import text
from bpfload.errors import ResolveError
from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.lists import LAST_VIEW, Position
from bpfload.formats.dwarf.scan import MAX_NAME
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.gopclntab import is_go
from bpfload.formats.elf.source_names import last_component
from bpfload.formats.elf.symtab import SymbolDefinition, is_glob
from bpfload.formats.image import Image
from bpfload.formats.machine.code import LONGEST_INSTRUCTION, FunctionCode
from bpfload.lang.model import Where
from bpfload.progress import tracked
from bpfload.sites import functions, go_convention
from bpfload.sites.spots import folding, instances
from bpfload.tuples import NamedTuple

_MOST_PADDING = 16
_COROUTINE_PART = re.compile(r"\.(resume|destroy|cleanup)\b")


class Spot(NamedTuple):
    position: Position
    function: str
    instance: Entry | None  # None without DWARF
    file: str | None = None
    line: int | None = None
    is_entry: bool = False  # of the instance; such a spot may move a little
    is_line: bool = False  # it stands for a line, though that may be the instance's first
    is_copy: bool = False  # in an unrolled loop, and found from the code alone
    missed: tuple[str, ...] = ()  # what the spots of its point do not see between them

    @property
    def address(self) -> int:
        return self.position.address

    @property
    def is_call(self) -> bool:
        """Whether it stands for a call of its function."""
        return self.is_entry and not self.is_line

    @property
    def is_inlined(self) -> bool:
        return self.instance is not None and self.instance.tag == "inlined_subroutine"


def entries(image: Image, point: Where) -> list[Spot]:
    """One spot for each way into the function, so that every call passes exactly one."""
    name, file = point.function or "", point.file
    named = [s for s in image.symbols.named(name) if s.may_be_code]
    is_version = file and "." not in file and any(s.version for s in named)
    version = file if is_version or any(s.version == file for s in named) else None
    symbols = [
        s
        for s in functions.entry_symbols(image.symbols, name, version or "")
        if image.is_code(s.address)
    ]
    passed_over = {s.address for s in named} - {s.address for s in symbols}
    symbols += [
        s
        for s in (() if version else functions.source_entry_symbols(image.elf, image.symbols, name))
        if image.is_code(s.address) and not instances.described_at(image, s.address)
    ]
    found: dict[tuple[Position, str], Spot] = {}
    fragments = []
    for spot in () if version else described(image, name):
        if spot.is_inlined:
            found.setdefault((spot.position, spot.function), spot)
        elif any(functions.is_fragment(s.name) for s in image.symbols.starting_at(spot.address)):
            fragments.append(spot)
        elif spot.address not in passed_over:
            found.setdefault((spot.position, ""), spot)
    for symbol in symbols:
        start = Position(symbol.address)
        if (start, "") in found or _delegates(symbol.name, name):
            continue
        spot = _of_symbol(image, symbol)
        # gcc's debug info may start a function after the NOPs that ftrace patches, as on arm64.
        skips = range(1, min(symbol.size, _MOST_PADDING + 1)) if spot.instance is None else ()
        padded = [key for skip in skips if (key := (Position(start.address + skip), "")) in found]
        if not padded:
            found[start, ""] = spot
        elif point.is_return or point.offset is not None:
            found[start, ""] = found.pop(padded[0])._replace(position=start)
    spots = list(found.values()) or fragments
    if file and not version:
        files = sorted({spot.file for spot in spots if spot.file})
        spots = [spot for spot in spots if spot.file and is_file(spot.file, file)]
        if files and not spots:
            raise ResolveError(f"{name} is not defined in {file}", remedy=" or ".join(files[:5]))
    return sorted(spots, key=lambda spot: spot.position)


def at_offset(image: Image, entry: Spot, offset: int) -> Spot:
    symbol = next(iter(image.symbols.starting_at(entry.address)), None)
    spans = lists.ranges(entry.instance) if entry.instance else []
    size = next((end - start for start, end in spans if start == entry.address), 0)
    size = symbol.size if symbol and symbol.size else size
    if size and offset >= size:
        raise ResolveError(
            f"{entry.function}+{offset} lies beyond the function", f"it has {size} bytes"
        )
    _check_boundary(image, entry.function, entry.address, entry.address + offset, entry.instance)
    return _inside(entry, entry.address + offset) if offset else entry._replace(is_entry=False)


def at_address(image: Image, address: int) -> Spot:
    symbol, function = image.symbols.containing(address), instances.described_at(image, address)
    starts = (
        [start for start, end in lists.ranges(function) if start <= address < end]
        if function
        else []
    )
    starts += [symbol.address] if symbol else []
    if not starts and image.is_code(address):
        starts += [row.start for row in image.frames.rows(address)[:1]]
    if not image.is_code(address) or not starts:
        cause = "it is in no function of the file"
        raise ResolveError(
            f"cannot probe {image.stated(address):#x}", cause, "an address as objdump -d shows it"
        )
    name = symbol.name if symbol else f"{starts[0]:#x}"
    _check_boundary(image, name, max(starts), address, function)
    if function is None:
        return Spot(Position(address), name, None)
    if instances.entry_of(function, image) == Position(address):
        return of_instance(function, Position(address))._replace(is_entry=False)
    return _inside(of_instance(instances.innermost(function, address), Position(address)), address)


def at_start(image: Image, address: int) -> Spot:
    """The entry of the function whose code starts here, even if nothing names it."""
    symbol = image.symbols.containing(address)
    if symbol and symbol.address == address:
        return _of_symbol(image, symbol)
    return Spot(Position(address), f"{address:#x}", None, is_entry=True)


def of_instance(instance: Entry, position: Position) -> Spot:
    source = lines.file_of(instance), instance.number("decl_line")
    if not source[1] and instance.tag == "subprogram" and go_convention.is_go(instance):
        table = lines.table_of(instance.unit)  # an older Go states no line
        source = (table.file(row.file), row.line) if (row := table.at(position.address)) else source
    return Spot(position, instances.full_name(instance), instance, *source, is_entry=True)


def is_file(path: str, wanted: str) -> bool:
    """Whether `wanted` is the end of `path`, in whole components."""
    wanted = posixpath.normpath(wanted)
    while wanted.startswith("../"):
        wanted = wanted[3:]
    return (
        path == wanted
        or path.endswith(f"/{wanted}")
        or (is_glob(wanted) and fnmatchcase(path, f"*/{wanted}"))
    )


def described(image: Image, name: str) -> Iterator[Spot]:
    """The entries that the debug info gives a name."""
    if image.info is None:
        return
    found = _go_functions(image.info, name) if is_go(image.elf) else []
    found = found or list(image.info.find("functions", last_component(name)))
    by_function = defaultdict(list)
    for instance in found:
        by_function[instances.outermost(instance), instances.origin_of(instance)].append(instance)
    for (function, _), twins in tracked(by_function.items(), f"finding the sites of {name}"):
        if instances.is_called(twins[0], name):
            yield from of_twins(image, function, twins, name)


def of_twins(image: Image, function: Entry, twins: list[Entry], name: str) -> Iterator[Spot]:
    """The entries of one function's instances that lie in the code of `function`."""
    positions = {twin: at for twin in twins if (at := instances.entry_of(twin, image))}
    for instance, position in [*positions.items(), *_duplicated_entries(function, positions)]:
        is_out_of_line = instance is function
        if not (
            _delegates(instance.string("linkage_name"), name, instance.unit.is_from_llvm)
            or _resumes_a_coroutine(instance, image, position.address)
            or (not is_out_of_line and (_continues_a_call(instance) or is_borrowed(instance)))
        ):
            yield of_instance(instance, position)


def _go_functions(info: DebugInfo, wanted: str) -> list[Entry]:
    from bpfload.formats.elf.go_names import functions_meant

    indexed = info.names("functions")
    # The index cuts a long name, mostly within its type arguments.
    cut = {name for name in indexed if len(text.encode(name)) >= MAX_NAME}
    cut = {name for name in cut if re.split(r"\W", name.partition("[")[0])[-1] in wanted}
    names = functions_meant(wanted, indexed - cut) | cut
    found = [entry for name in sorted(names) for entry in info.exactly("functions", name)]
    meant = functions_meant(wanted, {entry.name for entry in found})
    return [entry for entry in found if entry.name in meant]


def _delegates(symbol: str, wanted: str, is_llvm: bool = False) -> bool:
    """The destructor that `delete` calls goes on to another. So does clang's for a whole object."""
    endings = ("D0Ev", "D1Ev") if is_llvm else "D0Ev"
    return symbol.startswith("_Z") and symbol.endswith(endings) and symbol != wanted


def _continues_a_call(instance: Entry) -> bool:
    """gcc splits a function, and may inline the second part back as if it called itself."""
    caller = next(instances.enclosing(instance), None)
    if caller is None or instances.origin_of(caller) is not instances.origin_of(instance):
        return False
    call = instance.own("call_line"), instance.own("call_column")
    return not call[0] or call == (instance.number("decl_line"), instance.number("decl_column"))


def is_borrowed(instance: Entry) -> bool:
    """gcc folds equal parts of two functions into one, and inlines it in both under one name."""
    caller = next(instances.enclosing(instance), None)
    if caller is None or not instance.unit.is_from_gcc:
        return False
    if instances.origin_of(caller) is instances.origin_of(instance):
        return False
    # A macro that defines both functions gives them, and the call, one place as well.
    call = _place(instance, "call")
    return bool(call[1]) and call == _place(instance, "decl") != _place(caller, "decl")


def _place(instance: Entry, kind: str) -> tuple[str | None, int | None, int | None]:
    line, column = (instance.number(f"{kind}_{part}") for part in ("line", "column"))
    return lines.file_of(instance, f"{kind}_file"), line, column


def _resumes_a_coroutine(instance: Entry, image: Image, address: int) -> bool:
    """The functions that resume and destroy a C++ coroutine bear its name."""
    origin, caller = instances.origin_of(instance), next(instances.enclosing(instance), None)
    if instance.unit.is_from_gcc:
        names = (parameter.name for parameter in origin.children("formal_parameter"))
        return bool(origin.number("artificial")) and [*names] == ["frame_ptr"]
    if all(variable.name != "__promise" for variable in origin.children("variable")):
        return False
    if caller:
        return "::coroutine_handle<" in instances.full_name(caller)
    return any(_COROUTINE_PART.search(s.name) for s in image.symbols.starting_at(address))


def _duplicated_entries(
    function: Entry, stated: dict[Entry, Position]
) -> Iterator[tuple[Entry, Position]]:
    """Unrolling copies an inlined call. gcc describes one entry, but its line table marks each."""
    twins = [twin for twin in stated if twin is not function]
    marked = next((twin for twin in twins if "GNU_entry_view" in twin.attributes), None)
    if marked is None:
        return
    table, first = lines.table_of(function.unit), stated[marked]
    here = [
        row
        for row in table.between(first.address, first.address + 1)
        if row.view >= first.view and row.flags & lines.STATEMENT
    ]
    sources = [(row.file, row.line, row.column) for row in here]
    # If a macro wrote the function, all its statements look like its entry.
    if not here or here[0].line != marked.number("decl_line") or sources[0] in sources[1:2]:
        return
    for span in lists.ranges(function):
        for row in table.on_line(here[0].line, *span):
            mark = Position(row.address, row.view)
            is_entry = (
                row.flags & lines.STATEMENT and (row.file, row.line, row.column) == sources[0]
            )
            if is_entry and mark not in stated.values():
                instance = owner(list(stated), mark)
                if instance and instance is not function:
                    yield instance, mark


def owner(twins: list[Entry], position: Position) -> Entry | None:
    """Of several instances of one function, the one that is running at a position."""
    address = position.address

    def has_begun(twin: Entry) -> bool:
        return (
            twin.address("entry_pc") != address
            or (twin.own("GNU_entry_view") or 0) <= position.view
        )

    def is_live(twin: Entry) -> bool:
        listed = (
            v
            for v in twin.children("formal_parameter", "variable")
            if lists.single_location(v) is None
        )
        return any(start <= position < end for v in listed for start, end, _ in lists.locations(v))

    def evidence(twin: Entry) -> tuple[bool, ...]:
        touches = twin.address("entry_pc") == address or any(
            s <= address <= e for s, e in lists.ranges(twin)
        )
        return (
            has_begun(twin) and touches,
            is_live(twin),
            has_begun(twin) and lists.covers(twin, address),
        )

    if len(twins) < 2:
        return next(iter(twins), None)
    # Of equals, the innermost, which comes last.
    best = max(reversed(twins), key=evidence)
    return best if any(evidence(best)) else None


def _of_symbol(image: Image, symbol: SymbolDefinition) -> Spot:
    """An alias, or code that has no debug info."""
    position, function = Position(symbol.address), instances.described_at(image, symbol.address)
    if function is None or symbol.name in folding.folded_into(function, symbol.address, image):
        return Spot(position, demangle(symbol.name), None, is_entry=True)
    spot = of_instance(function, position)._replace(
        is_entry=instances.entry_of(function, image) == position
    )
    return spot if symbol.name.startswith(("_Z", "_R")) else spot._replace(function=symbol.name)


def _inside(spot: Spot, address: int) -> Spot:
    spot = spot._replace(position=Position(address, LAST_VIEW), is_entry=False)
    if spot.instance and (row := (table := lines.table_of(spot.instance.unit)).at(address)):
        return spot._replace(file=table.file(row.file), line=row.line or None)
    return spot


def _check_boundary(
    image: Image, name: str, start: int, address: int, function: Entry | None
) -> None:
    """A breakpoint inside an instruction would corrupt it."""
    if address == start or (
        function and address in instances.code_of(function, image).instructions
    ):
        return
    known = FunctionCode(image, [(start, address + LONGEST_INSTRUCTION)]).instructions
    if address in known or any(instruction.end == address for instruction in known.values()):
        return
    around = next((i for i in known.values() if i.address < address < i.end), None)
    if around is None and not image.read(start, address):
        return  # a debug file alone, to which nothing can be attached
    what = f"cannot probe {name}+{address - start}"
    if around is None:
        raise ResolveError(what, "an instruction before it could not be decoded", "a line instead")
    remedy = f"{name}+{around.address - start} or {name}+{around.end - start}"
    raise ResolveError(what, "it is not the start of an instruction", remedy)
