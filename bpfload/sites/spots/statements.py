"""From a line of source to the spots in the code where it starts."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from bpfload.errors import ResolveError, suggest
from bpfload.formats.dwarf import lines, lists
from bpfload.formats.dwarf.lines import LineRow
from bpfload.formats.dwarf.lists import Position
from bpfload.formats.dwarf.units import Entry, Unit
from bpfload.formats.image import Image
from bpfload.lang.dwarf_types import scope_names
from bpfload.progress import tracked
from bpfload.sites.spots import entries, instances
from bpfload.sites.spots.entries import Spot


def in_file(image: Image, file: str, line: int) -> list[Spot]:
    files = list(_units_with(image, file))
    if not files:
        known = (
            {posixpath.basename(u.root.name) for u in image.info.units()} if image.info else set()
        )
        remedy = suggest(posixpath.basename(file), known)
        raise ResolveError(f"no code of {image.elf.path} comes from {file}", remedy=remedy)
    found = [
        spot
        for unit, numbers in tracked(files, f"reading the lines of {file}")
        for spot in _spots(image, unit, numbers, line)
    ]
    if not found:
        raise _no_code(f"{file}:{line}", line, lines_of_file(image, file), f"{file}:")
    return found


def in_function(image: Image, entries: list[Spot], offset: int) -> list[Spot]:
    """`offset` counts from the declaration of the function whose entries these are."""
    found = []
    for unit, (name, file, declared) in _definitions(image, entries, with_bodies=offset > 0):
        numbers = _numbers(unit, file)
        found += [
            s
            for s in _spots(image, unit, numbers, declared + offset)
            if s.instance and s.instance.name == name
        ]
    if not found:
        first = entries[0]
        known = [line - (first.line or 0) for line in lines_of_function(image, entries)]
        raise _no_code(f"{first.function}:{offset}", offset, known, f"{first.function}:")
    return found


def at_first_statement(image: Image, entry: Spot) -> list[Spot]:
    """In place of an entry that is not marked, as its lowest address may be on another path."""
    assert entry.instance
    function = instances.outermost(entry.instance)
    marks: dict[int, Position] = {}
    table = lines.table_of(function.unit)
    for row in _statements(function.unit, lists.ranges(function)):
        file = table.file(row.file)
        if _is_same_file(file, entry.file) and _owner(function, row, file) is entry.instance:
            marks.setdefault(row.address, Position(row.address, row.view))
    start, code = instances.entry_of(function, image), instances.code_of(function, image)
    first = code.reached([start.address] if start else [], marks)
    onward = {address: code.reached(code.successors(address), marks) for address in first}
    # One that leads straight to another would count its calls twice.
    kept = (at for at in first if all(at in onward[other] for other in onward[at] & first))
    return [entry._replace(position=marks[address]) for address in kept] or [entry]


def copies_without(image: Image, found: list[Spot]) -> list[Spot]:
    """The entries of the inlined copies and clones in which a line has no spot."""
    having = {spot.instance for spot in found}
    defined = {(i.name, lines.file_of(i), i.number("decl_line")) for i in having if i}
    return [
        entry
        for name in {name for name, _, _ in defined}
        for entry in entries.described(image, name)
        if entry.instance not in having and (name, entry.file, entry.line) in defined
    ]


def lines_of_file(image: Image, file: str) -> list[int]:
    rows = (
        row.line
        for unit, numbers in _units_with(image, file)
        for row in _statements(unit, [(1, 1 << 64)])
        if row.file in numbers and image.is_code(row.address)
    )
    return sorted(set(rows))


def lines_of_function(image: Image, entries: list[Spot]) -> list[int]:
    found = set()
    for unit, (name, file, _) in _definitions(image, entries):
        numbers = _numbers(unit, file)
        copies = (
            i for i in unit.with_code(*instances.FUNCTIONS) if lists.ranges(i) and i.name == name
        )
        for function in dict.fromkeys(map(instances.outermost, copies)):
            for row in _statements(unit, lists.ranges(function)):
                owner = (
                    row.file in numbers and row.line not in found and _owner(function, row, file)
                )
                if owner and owner.name == name:
                    found.add(row.line)
    return sorted(found)


def _async_bodies(image: Image, starts: list[Spot]) -> Iterator[Spot]:
    """Rust's `async fn` only makes a future. Its lines are in the function that polls that."""
    for start in {(s.function, s.file, s.line): s for s in starts}.values():
        result = start.instance and start.instance.reference("type")
        if result and result.name.startswith("GenFuture<"):  # as it was wrapped before Rust 1.67
            result = next((t.follow("type") for t in result.children("template_type_param")), None)
        if result and result.name.startswith("{async_fn_env#0}"):
            scopes = scope_names(result)
            for body in entries.described(image, "::".join([*scopes[-1:], "{async_fn#0}"])):
                if (
                    body.instance
                    and body.file == start.file
                    and scope_names(body.instance) == scopes
                ):
                    yield body._replace(line=start.line)


def _definitions(
    image: Image, entries: list[Spot], with_bodies: bool = True
) -> list[tuple[Unit, tuple[str, str, int]]]:
    bodies = list(_async_bodies(image, entries)) if with_bodies else []
    made = {(body.file, body.line) for body in bodies}
    found = [
        (s.instance.unit, (s.instance.name, s.file, s.line))
        for s in (*(entry for entry in entries if (entry.file, entry.line) not in made), *bodies)
        if s.instance and s.file and s.line
    ]
    if not found:
        cause = f"{image.elf.path} has no line information for it"
        raise ResolveError(
            f"cannot find the lines of {entries[0].function}", cause, "building with -g"
        )
    return list(dict.fromkeys(found))


def _units_with(image: Image, file: str) -> Iterator[tuple[Unit, set[int]]]:
    units = [unit for unit in image.info.units() if not unit.type_offset] if image.info else []
    for unit in lines.may_name(tracked(units, f"looking for {file}"), posixpath.basename(file)):
        if numbers := _numbers(unit, file):
            yield unit, numbers


def _numbers(unit: Unit, file: str) -> set[int]:
    table = lines.table_of(unit)
    named = table.numbers_named(posixpath.basename(file))
    return {number for number in named if entries.is_file(table.file(number) or "", file)}


def _statements(unit: Unit, spans: Iterable[tuple[int, int]]) -> Iterator[LineRow]:
    table = lines.table_of(unit)
    return (
        r for span in spans for r in table.between(*span) if r.flags & lines.STATEMENT and r.line
    )


def _spots(image: Image, unit: Unit, numbers: set[int], line: int) -> Iterator[Spot]:
    table, by_instance = lines.table_of(unit), defaultdict(list)
    for row in table.on_line(line):
        if row.file in numbers and row.flags & lines.STATEMENT and image.is_code(row.address):
            function = instances.function_at(unit, row.address)
            if function and (instance := _owner(function, row, table.file(row.file))):
                by_instance[instance].append(row)
    for instance, rows in by_instance.items():
        if entries.is_borrowed(instance):
            continue
        entry = instances.entry_of(instance, image)
        for row in _starts(image, instance, rows):
            position = Position(row.address, row.view)
            spot = entries.of_instance(instance, position)
            spot = spot._replace(file=table.file(row.file), line=line)
            yield spot._replace(is_entry=position == entry, is_line=True)


def _owner(function: Entry, row: LineRow, file: str | None) -> Entry | None:
    """The instance whose source holds a row. Ranges cannot tell: a statement may have no code."""
    owners = function.unit.memo.setdefault(f"owners {function.offset}", {})
    if row not in owners:
        owners[row] = _find_owner(function, row, file)
    owner: Entry | None = owners[row]
    return owner


def _find_owner(function: Entry, row: LineRow, file: str | None) -> Entry | None:
    key = f"instances {function.offset}"
    if key not in function.unit.memo:
        every = [function, *instances.within(function)]
        function.unit.memo[key] = [(i, lines.file_of(i), i.number("decl_line") or 0) for i in every]
    before = [
        (declared, instance)
        for instance, its_file, declared in function.unit.memo[key]
        if _is_same_file(its_file, file) and declared <= row.line
        and (not _is_closure(instance) or lists.covers(instance, row.address))
    ]  # fmt: skip
    if not before or not function.unit.is_from_gcc:
        return instances.innermost(function, row.address)
    last = max(declared for declared, _ in before)
    twins = [instance for declared, instance in before if declared == last]
    return entries.owner(twins, Position(row.address, row.view))


@lru_cache(maxsize=1024)
def _is_same_file(one: str | None, other: str | None) -> bool:
    """After link-time optimisation, one unit may spell in full what another leaves relative."""
    return bool(one and other and (entries.is_file(one, other) or entries.is_file(other, one)))


def _is_closure(instance: Entry) -> bool:
    scope = instance.lineage()[-1].parent
    while scope is not None and scope.tag != "subprogram":
        scope = scope.parent
    return scope is not None


def _starts(image: Image, instance: Entry, rows: list[LineRow]) -> list[LineRow]:
    """Of a line's rows in one instance, those that give one hit each time that the line runs."""
    function = instances.outermost(instance)
    if len(rows) == 1 or instances.is_unoptimised(function):
        return rows[:1]
    if not function.unit.is_from_gcc:
        return _undominated(image, instance, rows)
    # gcc marks every copy of a statement, but a macro's statements all look like copies.
    column = min(row.column for row in rows)
    copies = [row for row in rows if row.column == column]
    if len(copies) == 1:
        return copies
    code = instances.code_of(function, image)
    if not code.instructions:
        return copies[:1]
    own = [
        r for r in _statements(function.unit, lists.ranges(function)) if r.file == copies[0].file
    ]
    others = [
        r
        for r in own
        if r.line != copies[0].line
        and (r.line > copies[0].line or _is_outside(function, instance, r))
    ]
    marks = defaultdict(list)
    for row in sorted([*copies, *others]):
        marks[row.address].append(row)
    entry = instances.entry_of(function, image)
    starts = [entry.address] if entry else []
    starts += [
        at
        for address, here in marks.items()
        if here[-1] not in copies and address in code.instructions
        for at in code.successors(address)
    ]
    reached = code.reached(starts, marks.keys())
    return [
        row
        for address, here in marks.items()
        for before, row in zip([None, *here], here, strict=False)
        if row in copies and (address in reached if before is None else before not in copies)
    ] or copies[:1]


def _is_outside(function: Entry, instance: Entry, row: LineRow) -> bool:
    """Whether an earlier line is other than that of a function which the instance calls."""
    owner = _owner(function, row, lines.table_of(function.unit).file(row.file))
    return owner is None or instance not in instances.enclosing(owner)


def _undominated(image: Image, instance: Entry, rows: list[LineRow]) -> list[LineRow]:
    """clang marks a line whenever its code resumes. Take marks of which no path passes two."""
    code = instances.code_of(instances.outermost(instance), image)
    rows = [
        row for row in rows if not is_speculated(image, instance, row.address, row.line)
    ] or rows
    kept = rows[:1]
    for row in rows[1:]:
        taken = [other.address for other in kept]
        if (
            code.instructions
            and not code.reached(taken, [row.address])
            and not code.reached([row.address], taken)
        ):
            kept.append(row)
    return kept


def is_speculated(image: Image, instance: Entry, address: int, line: int) -> bool:
    """Whether a line's first code comes before the branch of an earlier line, which may skip it."""
    function = instances.outermost(instance)
    code, start = instances.code_of(function, image), instances.entry_of(function, image)
    run = list(code.run_from(address))
    if not (start and run and run[-1].effect == "branch"):
        return False
    if not 0 < instances.line_at(instance, run[-1].address) < line:
        return False
    if any(
        i.effect in ("call", "store") and instances.line_at(instance, i.address) == line
        for i in run
    ):
        return False
    # The test of a loop comes last, and leads back to where every path to the line has been.
    onward = code.successors(run[-1].address)
    heads = onward + [
        i.target for at in onward for i in code.run_from(at) if i.effect == "jump" and i.target
    ]
    return all(
        head != address and address in code.reached([start.address], {head, address})
        for head in heads
    )


def _no_code(point: str, line: int, known: list[int], prefix: str) -> ResolveError:
    near = [n for n in known if n < line][-1:] + [n for n in known if n > line][:2]
    remedy = " or ".join(f"{prefix}{n}" for n in near)
    return ResolveError(f"cannot probe {point}", "no code starts on that line", remedy)
