"""The size and the initial contents of each map."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping

from bpfload.errors import UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.abi.flags import BPF_F_STACK_BUILD_ID
from bpfload.formats.btf.types import COMPOSITES, MAX_DEPTH, Kind
from bpfload.objects.spec import KCONFIG, MAX_DATA_SIZE, MapSpec, ObjectSpec, VariableSpec

_TERM = re.compile(r"\s*map:([^\s\[=]+)\.(value|event)(?:\[([^]]*)\])?\s*=\s*([^,]+)(?:,|$)")
_SIZE_NAME = re.compile(r"(.+?)(\.inner)?(?:\.(max_entries|key_size|value_size))?")
MAX_TERM_ENTRIES = 1 << 22
_DEFAULT_FRAMES, _DEFAULT_STACKS = 127, 16384


def named_map(maps: Mapping[str, MapSpec], name: str, *types: MapType) -> MapSpec:
    if name not in maps:
        raise UsageError(f"there is no map {name!r}", remedy=suggest(name, maps))
    if types and maps[name].type not in types:
        raise UsageError(f"map {name} is not of type {' or '.join(t.name for t in types)}")
    return maps[name]


def resized(maps: Mapping[str, MapSpec], sizes: Mapping[str, int]) -> dict[str, MapSpec]:
    """Apply sizes named MAP or MAP[.inner].FIELD, and then the defaults."""
    changed = dict(maps)
    for place, size in sizes.items():
        match = None if place in maps else _SIZE_NAME.fullmatch(place)
        name, inner, field = match.groups() if match else (place, None, None)
        spec, field = named_map(changed, name), field or "max_entries"
        if not inner:
            changed[name] = _with_size(spec, field, size)
        elif spec.inner:
            changed[name] = spec._replace(inner=_with_size(spec.inner, field, size))
        else:
            raise UsageError(f"map {name} holds no maps", remedy=f"{name}.{field}")
    return {name: _with_defaults(spec) for name, spec in changed.items()}


def _with_size(spec: MapSpec, field: str, size: int) -> MapSpec:
    if not isinstance(size, int) or not 0 < size < 1 << 32:
        raise UsageError(f"the {field} of {spec.name} cannot be {size!r}", remedy="1 to 2**32 - 1")
    can_grow = field == "value_size" and spec.value_size <= size <= MAX_DATA_SIZE
    if spec.type == MapType.STRUCT_OPS:
        raise UsageError(f"cannot resize {spec.name}", "a struct_ops has the kernel's size")
    if spec.data is not None and spec.type != MapType.ARENA and not can_grow:
        remedy = f"a {spec.name}.value_size from {spec.value_size} to {MAX_DATA_SIZE}"
        cause = "it holds variables, in one entry that can only grow"
        raise UsageError(f"cannot resize {spec.name}", cause, remedy)
    if field == "max_entries":
        return spec._replace(max_entries=size)
    # A type of another size would show only a part of each entry.
    if field == "key_size" and size != spec.key_size:
        return spec._replace(key_size=size, key_type=None)
    if field == "value_size" and size != spec.value_size:
        data = spec.data and spec.data.ljust(size, b"\0")
        return spec._replace(value_size=size, value_type=None, data=data)
    return spec


def _with_defaults(spec: MapSpec) -> MapSpec:
    """Fill in what libbpf-tools leave for their user-space half to set."""
    if spec.type != MapType.STACK_TRACE:
        return spec
    frame_size = 32 if spec.flags & BPF_F_STACK_BUILD_ID else 8
    return spec._replace(
        key_size=spec.key_size or 4,
        value_size=spec.value_size or _DEFAULT_FRAMES * frame_size,
        max_entries=spec.max_entries or _DEFAULT_STACKS,
    )


def with_data(spec: MapSpec, pieces: Mapping[int, bytes]) -> MapSpec:
    data = bytearray(spec.data or spec.value_size)
    for offset, piece in pieces.items():
        data[offset : offset + len(piece)] = piece
    return spec._replace(data=bytes(data))


def constant_bytes(
    spec: ObjectSpec, constants: Mapping[str, object]
) -> dict[str, dict[int, bytes]]:
    """For each data map, the bytes to put at each offset."""
    pieces: dict[str, dict[int, bytes]] = {}
    for name, value in constants.items():
        variable = spec.variables.get(name)
        if name in spec.externs and spec.externs[name].section == KCONFIG:
            continue  # the relocator takes it
        if variable is None:
            remedy = suggest(name, spec.variables) or "declare it as a `const volatile` global"
            raise UsageError(f"there is no variable {name!r} to set", remedy=remedy)
        is_in_code = variable.constant and spec.maps[variable.map].type != MapType.STRUCT_OPS
        if is_in_code and variable.type and not _is_volatile(variable):
            raise UsageError(
                f"cannot set {name}",
                "it is const and not volatile, so the compiler has built its value into the code",
                "declare it `const volatile`",
            )
        with within(f"setting {name}"):
            pieces.setdefault(variable.map, {})[variable.offset] = _encode(variable, value)
    return pieces


def _is_volatile(variable: VariableSpec) -> bool:
    """A struct or an array is read from memory in any case, unless an index is constant."""
    declared = variable.type
    for _ in range(MAX_DEPTH):
        if declared is None or declared.kind in (Kind.VOLATILE, Kind.ARRAY, *COMPOSITES):
            return True
        if declared is declared.resolved:
            break
        declared = declared.target
    return False


def _encode(variable: VariableSpec, value: object) -> bytes:
    from bpfload.lang import codec

    if variable.type:
        parsed = codec.parse(variable.type, value) if isinstance(value, str) else value
        return codec.encode(variable.type, parsed)
    if isinstance(value, bytes) and len(value) == variable.size:
        return value
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    if isinstance(value, str) and value.strip()[:1].isalpha():
        cause = "the object has no BTF for it, so it takes only a number"
        raise UsageError(f"cannot store {value!r}", cause, "compile with -g")
    return _untyped(value, variable.size)


def _untyped(value: object, size: int) -> bytes:
    number = _integer(value) if isinstance(value, str) else value
    if not isinstance(number, int) or size not in (1, 2, 4, 8):
        raise UsageError(f"cannot store {value!r} in {size} bytes of no known type", remedy="-g")
    if not -(1 << 8 * size - 1) <= number < 1 << 8 * size:
        raise UsageError(f"{value} is out of range", f"it does not fit in {size} bytes")
    return (number % (1 << 8 * size)).to_bytes(size, "little")


def _integer(text: str) -> int:
    try:
        return int(text, 16 if "x" in text.lower() else 10)
    except ValueError:
        raise UsageError(f"{text.strip()!r} is not a number", remedy="decimal, or 0x hex") from None


def parse_terms(
    terms: str, maps: Mapping[str, MapSpec]
) -> tuple[dict[str, dict[bytes, bytes]], dict[str, str]]:
    """perf's terms: the entries of `.value`, and the events of `.event`."""
    entries: dict[str, dict[bytes, bytes]] = {}
    events: dict[str, str] = {}
    at = 0
    while at < len(terms):
        match = _TERM.match(terms, at)
        if match is None:
            remedy = "map:NAME.value[0,3...5]=NUMBER or map:NAME.event=EVENT"
            raise UsageError(f"cannot read the term {terms[at:]!r}", remedy=remedy)
        name, field, indexes, value = match.groups()
        at = match.end()
        with within(match[0].strip(" ,")):
            if field == "value":
                spec = named_map(maps, name, MapType.ARRAY)
                stored = dict.fromkeys(_keys(indexes, spec), _untyped(value, spec.value_size))
                entries.setdefault(name, {}).update(stored)
            elif indexes in (None, "all"):
                events[named_map(maps, name, MapType.PERF_EVENT_ARRAY).name] = value.strip()
            else:
                raise UsageError("an event goes in every CPU's slot", remedy="no indexes")
    return entries, events


def _keys(indexes: str | None, spec: MapSpec) -> list[bytes]:
    everything = indexes is None or indexes.strip() == "all"
    ranges = []
    for part in [f"0...{spec.max_entries - 1}"] if everything else str(indexes).split(","):
        first, _, last = part.partition("...")
        low, high = _integer(first), _integer(last or first)
        if not 0 <= low <= high < spec.max_entries:
            raise UsageError(f"[{part}] is out of range", f"it has {spec.max_entries} entries")
        ranges.append(range(low, high + 1))
    if sum(map(len, ranges)) > MAX_TERM_ENTRIES:
        raise UsageError(f"a term sets at most {MAX_TERM_ENTRIES} entries")
    return [struct.pack("=I", index) for span in ranges for index in span]
