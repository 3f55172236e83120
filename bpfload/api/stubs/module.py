"""Writes the module: a class for each struct, the names in a session, and `load`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from bpfload import api
from bpfload.api.stubs.annotations import Annotations, quoted, typed_dict
from bpfload.errors import UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.btf.types import Type
from bpfload.kernel.events import inference
from bpfload.kernel.runtime import maps, nested
from bpfload.kernel.runtime.mapfile import PER_CPU
from bpfload.kernel.tracee import Path
from bpfload.lang import decoding
from bpfload.lang.btf_types import from_btf
from bpfload.lang.named_types import named_type
from bpfload.objects.source import is_script
from bpfload.objects.spec import KCONFIG, MapSpec, ObjectSpec

_HEAD = '''\
"""The types of a BPF object. `bpfload stubs` wrote this: run it again when the object changes."""
# ruff: noqa
# mypy: disable-error-code="assignment, override"
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false

from __future__ import annotations

import builtins
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict, overload

import bpfload
from bpfload import typed

'''
_TAIL = '''\
    @overload
    def events(self, name: bpfload.Map, *, pages: int | None = None) -> bpfload.Reader: ...
    @overload
    def events(
        self, name: str | bpfload.Map | None, type: Any, *, pages: int | None = None
    ) -> bpfload.Reader: ...
    @overload
    def events(self, *, type: Any, pages: int | None = None) -> bpfload.Reader: ...
    def events(self, *arguments: Any, **options: Any) -> Any:
        return super().events(*arguments, **options)


def load(source: Any = OBJECTS, *, constants: Constants | None = None, **options: Any) -> Session:
    """As `bpfload.load`, whose options it takes."""
    return Session.load(source, constants=constants, **options)'''
_RESERVED = (
    "Any Literal Protocol TypedDict Sequence Path Maps Variables Programs Constants Session OBJECTS"
)
GENERIC = (maps.Map, maps.ArrayMap, maps.QueueMap, maps.BloomFilter, nested.MapOfMaps)
_BUFFERS = (MapType.RINGBUF, MapType.PERF_EVENT_ARRAY)


def stubs_of(
    source: Path | Sequence[Path], *, events: Mapping[str, str] = {}, folder: Path = "."
) -> list[str]:
    """Give the lines of a module that has an object's types, and a `load` that returns them.

    events  the C type of a buffer's events, where it cannot be inferred
    folder  where the module will lie. It finds the object by a path from there
    """
    paths = [source] if isinstance(source, str | os.PathLike) else list(source)
    if script := next((path for path in paths if is_script(os.fspath(path))), None):
        cause = "its maps are Python objects already, and their types come from the probed code"
        raise UsageError(f"{script} needs no stubs", cause, "import it")
    spec = api.read(paths)
    places = (
        quoted(os.path.relpath(path, os.path.realpath(folder)))
        for path in map(os.path.realpath, paths)
    )
    objects = ", ".join(f"Path(__file__).resolve().parent / {place}" for place in places)
    with within(spec.path):
        body = _Module(spec, events).lines()
    return [*_HEAD.split("\n")[:-1], f"OBJECTS = [{objects}]", "", "", *body, *_TAIL.split("\n")]


class _Module:
    def __init__(self, spec: ObjectSpec, events: Mapping[str, str]) -> None:
        self._spec, self._types = spec, Annotations(_RESERVED.split())
        self._buffers = [name for name, found in spec.maps.items() if found.type in _BUFFERS]
        self._given = events
        for name in events.keys() - self._buffers:
            raise UsageError(f"there is no buffer {name!r}", remedy=suggest(name, self._buffers))

    def lines(self) -> list[str]:
        spec = self._spec
        variables = {name: self._both(v.type, v.size, name) for name, v in spec.variables.items()}
        writes = {n: pair[1] for n, pair in variables.items() if not spec.variables[n].constant}
        settings = {name: pair[1] for name, pair in variables.items()}
        settings |= {name: "int | str" for name, e in spec.externs.items() if e.section == KCONFIG}
        lines = [
            *_table("Maps", "bpfload.Map", {name: self._map(m) for name, m in spec.maps.items()}),
            *_table("Variables", "Any", {n: pair[0] for n, pair in variables.items()}, writes),
            *_table("Programs", "typed.Program", dict.fromkeys(spec.programs, "typed.Program")),
            *typed_dict("Constants", settings),
            *self._session(),
        ]
        return [*self._types.classes, *lines]

    def _both(self, declared: Type | None, size: int, hint: str) -> tuple[str, str]:
        """What reading gives, and what writing takes."""
        declared = maps.fitting(declared, size)
        type_ = from_btf(declared) if declared else decoding.untyped(size)
        return self._types.read(type_, hint), self._types.written(type_, hint)

    def _map(self, spec: MapSpec) -> str:
        kind, name = nested.class_of(spec.type), spec.name
        if kind not in GENERIC:
            return f"typed.{kind.__name__}"
        if spec.data is not None:
            return "bpfload.Map"
        value, value_in = self._both(spec.value_type, spec.value_size, f"{name}_value")
        if kind is maps.QueueMap:
            return f"typed.TypedQueue[{value}, {value_in}]"
        if kind is maps.BloomFilter:
            return f"typed.TypedBloomFilter[{value_in}]"
        key, key_in = self._both(spec.key_type, spec.key_size, f"{name}_key")
        if kind is nested.MapOfMaps:
            inner = self._map(spec.inner) if spec.inner else "bpfload.Map"
            return f"typed.TypedMapOfMaps[{key}, {inner}, {key_in}]"
        if spec.type in PER_CPU:
            value, value_in = f"list[{value}]", f"Sequence[{value_in}]"
        return f"typed.TypedMap[{key}, {value}, {key_in}, {value_in}]"

    def _session(self) -> Iterator[str]:
        spec, sizes = self._spec, inference.sizes_sent_by(self._spec.functions.values())
        spellings, overloads = dict(self._given), []
        for name in self._buffers:
            given = self._given.get(name)
            declared = (
                named_type(spec.btf, given) if given else inference.inferred(spec, name, sizes)
            )
            event = self._types.read(from_btf(declared), f"{name}_event") if declared else "Any"
            if declared and declared.name:
                spellings.setdefault(name, str(declared))
            only = " | None = None" if len(self._buffers) == 1 else ""
            overloads += [
                "    @overload",
                "    def events(",
                f"        self, name: Literal[{quoted(name)}]{only}, *, pages: int | None = None",
                f"    ) -> typed.TypedReader[{event}]: ...",
            ]
        pairs = ", ".join(f"{quoted(name)}: {quoted(text)}" for name, text in spellings.items())
        yield "class Session(typed.TypedSession):"
        yield from (f"    {table.lower()}: {table}" for table in ("Maps", "Variables", "Programs"))
        yield from (f"    event_types = {{{pairs}}}", "", *overloads)


def _table(
    name: str, item: str, reads: Mapping[str, str], writes: Mapping[str, str] = {}
) -> list[str]:
    getters = [f"__getitem__(self, name: Literal[{quoted(n)}], /) -> {t}" for n, t in reads.items()]
    setters = [
        f"__setitem__(self, name: Literal[{quoted(n)}], value: {t}, /) -> None"
        for n, t in writes.items()
    ]
    lines = [f"class {name}(typed.ByName[{item}], Protocol):"]
    for signatures in (getters, setters):
        for signature in signatures:
            lines += ["    @overload"] if signatures[1:] else []
            lines.append(f"    def {signature}: ...")
    return [*lines, *([] if reads else ["    pass"]), "", ""]
