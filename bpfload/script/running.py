"""The Python side of a loaded script: its maps, its messages and its plain functions."""

from __future__ import annotations

import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

from bpfload.asm.refs import MapRef
from bpfload.errors import BpfWarning, UsageError
from bpfload.lang.values import Record
from bpfload.objects.spec import ObjectSpec
from bpfload.script import messages
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.compiler.inventory import EVENTS, GENERATIONS, Inventory, MapUse
from bpfload.script.decorators import AtMoment, roles_of
from bpfload.script.entries import AdditionFeed, LiveEntries
from bpfload.script.maps import RawMap, ScriptMap, Series, Stats
from bpfload.script.source import raised_in
from bpfload.script.stack_names import NEW_STACKS, StackNames
from bpfload.script.vocabulary import EVENT_SINK, Stack, StopTracing

_NUMBER = struct.Struct("=Q")
_ONLY_KEY = bytes(4)


class ScriptRun:
    """With `copies`, the script's own maps stay as they are, and `maps` has others like them."""

    def __init__(
        self, inventory: Inventory, raw: Mapping[str, RawMap], *, copies: bool = False
    ) -> None:
        self._inventory, self._raw = inventory, raw
        self.stacks = StackNames(raw[NEW_STACKS]) if NEW_STACKS in raw else None
        self.maps: dict[str, ScriptMap[Any, Any]] = {}
        self.wants_to_stop = False
        self._moment, self._generations = threading.local(), threading.Lock()
        self._decoders: dict[int, Callable[[bytes], str | Record]] = {}
        uses = sorted(inventory.maps.values(), key=lambda use: use.map._number)
        for use in uses:
            if not copies and (use.map._feed or isinstance(use.map._entries, LiveEntries)):
                remedy = "closing the earlier session first"
                raise UsageError(f"the map {use.name} is in use by another session", remedy=remedy)
        try:
            for use in uses:
                self._connect(use, use.map._empty() if copies else use.map)
        except BaseException:
            self.close()
            raise

    def decoded(self, record: bytes) -> str | Record | None:
        """Give a record's event, or the text that it prints."""
        (number,) = _NUMBER.unpack_from(record)
        if number == messages.STOP:
            self.wants_to_stop = True
            return None
        if number not in self._decoders:
            self._decoders[number] = self._format(number).decoder(self._find_stack)
        try:
            return self._decoders[number](record)
        except (ArithmeticError, TypeError, ValueError) as error:
            place = self._format(number).line.place
            warnings.warn(f"{place}: a line could not be formatted: {error}", BpfWarning, 1)
            return None

    def hold_still(self, holds: bool) -> None:
        """Let this thread see the added-to maps of one moment, until it lets go."""
        self._moment.now = object() if holds else None

    def close(self) -> None:
        """The maps keep their entries."""
        for found in self.maps.values():
            found._entries = dict(found._entries.items()) if not found._feed else found._entries
            found._collect()
            found._feed = None
        if self.stacks:
            self.stacks.close()

    def _format(self, number: int) -> messages.MessageFormat:
        return list(self._inventory.messages.values())[number - 1][1]

    def _find_stack(self, number: int) -> Stack:
        return self.stacks.find(number) if self.stacks else Stack(number, ())

    def _connect(self, use: MapUse, target: ScriptMap[Any, Any]) -> None:
        first = {} if isinstance(target, Series) else dict(use.map.items())
        if use.is_only_added_to:
            target._entries.update(first)
            target._feed = AdditionFeed(
                self._raw[use.name], use, target, self._find_stack,
                partial(self._set_generation, use), lambda: getattr(self._moment, "now", None),
            )  # fmt: skip
        else:
            live = LiveEntries(self._raw[use.name], use, self._find_stack)
            live.update(first)
            target._entries = live
        self.maps[use.name] = target

    def _set_generation(self, use: MapUse, number: int) -> None:
        with self._generations:
            numbers = bytearray(self._raw[GENERATIONS].lookup(_ONLY_KEY) or b"")
            _NUMBER.pack_into(numbers, 8 * use.number, number)
            self._raw[GENERATIONS].update(_ONLY_KEY, bytes(numbers))


def unattended(spec: ObjectSpec, raw: Mapping[str, RawMap]) -> ScriptRun:
    """Connect the maps of an augmenter, whose messages nobody would read."""
    assert isinstance(spec.script, CompiledScript)
    roles = (role for each in spec.script.script.functions for role in roles_of(each))
    refs = (insn.ref for function in spec.functions.values() for insn in function.insns)
    if MapRef(EVENTS) in refs or any(isinstance(role, AtMoment) for role in roles):
        what = "an augmenter cannot print, emit, stop, or have plain functions"
        raise UsageError(what, "the tracer shows only calls", "augment(...), or `bpfload run`")
    return ScriptRun(spec.script.inventory, raw)


class PlainFunctions:
    """Runs those that are not handlers, and lets them share the handlers' global numbers.

    `take` gets each batch of events that is for the user.
    """

    def __init__(
        self,
        functions: Iterable[FunctionType],
        run: ScriptRun,
        inventory: Inventory,
        variables: Any,
        take: Callable[[list[Record]], None],
    ) -> None:
        self._run, self._variables, self._take = run, variables, take
        self._check_constants = inventory.check_constants
        self._shared = dict(inventory.variables.values())
        self._moments = [
            (f, role) for f in functions for role in roles_of(f) if isinstance(role, AtMoment)
        ]
        self._for_events = self._at("event")
        self._due: dict[tuple[FunctionType, AtMoment], float] = {}
        self._has_started = self._has_ended = False

    @property
    def take_events(self) -> bool:
        return bool(self._for_events)

    @property
    def report(self) -> bool:
        """Say whether the script shows its results for itself."""
        return bool(self._at("end"))

    @property
    def shortest_interval(self) -> float:
        return min(
            (role.seconds for _, role in self._moments if role.seconds), default=float("inf")
        )

    def start(self) -> None:
        if not self._has_started:
            self._has_started = True
            for function in self._at("start"):
                self._call(function)

    def begin_intervals(self) -> None:
        now = time.monotonic()
        self._due = self._due or {
            pair: now + pair[1].seconds for pair in self._moments if pair[1].seconds
        }

    def deliver(self, records: Iterable[bytes]) -> None:
        """Print the lines, and give the events to their functions, or else to `take`, in order."""
        events, lines = list[Record](), list[str]()
        for message in map(self._run.decoded, records):
            if isinstance(message, str):
                if events:
                    self._take(events)
                    events = []
                lines.append(message)
            elif message is not None:
                if lines:
                    sys.stdout.write("".join(lines))
                    lines.clear()
                for function in self._for_events:
                    self._call(function, message)
                events += () if self._for_events else (message,)
        if lines:
            sys.stdout.write("".join(lines))
        if events:
            self._take(events)

    def run_due(self) -> None:
        for (function, role), due in self._due.items():
            if (now := time.monotonic()) >= due:
                self._due[function, role] += role.seconds * ((now - due) // role.seconds + 1)
                for found in self._run.maps.values():
                    if isinstance(found, Stats) and found._feed:
                        found._feed.turn()  # so that later extremes are not mixed with these
                self._call(function)

    def end(self) -> None:
        if self._has_started and not self._has_ended:
            self._has_ended, self._due = True, {}
            self._fetch_variables()
            for function in self._at("end"):
                self._call(function)

    def _at(self, moment: str) -> list[FunctionType]:
        return [function for function, role in self._moments if role.moment == moment]

    def _fetch_variables(self) -> dict[str, int]:
        values = {name: self._variables[name] for name in self._shared}
        for name, value in values.items():
            self._shared[name].set(value)
        return values

    def _call(self, function: FunctionType, *arguments: object) -> None:
        before = self._fetch_variables()
        self._run.hold_still(True)
        sink = EVENT_SINK.set(lambda fields: self._take([messages.plain_event(fields)]))
        try:
            function(*arguments)
            self._check_constants()
        except StopTracing:
            self._run.wants_to_stop = True
        except BrokenPipeError:
            raise
        except Exception as error:
            self._has_ended, self._due, self._for_events = True, {}, []
            raise raised_in(function.__code__.co_filename, error) from error
        finally:
            EVENT_SINK.reset(sink)
            self._run.hold_still(False)
        for name, value in before.items():
            if (now := self._shared[name].get()) != value:
                self._variables[name] = now
