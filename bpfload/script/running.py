"""The Python side of a loaded script: its maps and its messages."""

from __future__ import annotations

import struct
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from bpfload._native import Field
from bpfload.asm.refs import MapRef
from bpfload.errors import BpfWarning, UsageError
from bpfload.lang.values import Packed, Record
from bpfload.objects.spec import ObjectSpec
from bpfload.script import encoding, messages
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.compiler.inventory import EVENTS, Inventory, MapUse
from bpfload.script.decorators import AtMoment, roles_of
from bpfload.script.entries import AdditionFeed, LiveEntries, rows_of
from bpfload.script.generations import Generations
from bpfload.script.maps import LOCK, RawMap, ScriptMap, Series
from bpfload.script.shapes import stack_places, words_in
from bpfload.script.stack_names import KNOWN_STACKS, NEW_STACKS, StackNames
from bpfload.script.vocabulary import Stack

_NUMBER = struct.Struct("=Q")
_format_number = Field(Packed, 0, _NUMBER.size, "Q")


class ScriptRun:
    """With `copies`, the script's own maps stay as they are, and `maps` has others like them."""

    def __init__(
        self,
        inventory: Inventory,
        raw: Mapping[str, RawMap],
        wait_for_programs: Callable[[], None],
        *,
        copies: bool = False,
    ) -> None:
        self._inventory, self._raw = inventory, raw
        self._generations = Generations(raw, wait_for_programs)
        self.stacks = StackNames(raw[NEW_STACKS], raw[KNOWN_STACKS]) if NEW_STACKS in raw else None
        self.maps: dict[str, ScriptMap[Any, Any]] = {}
        self.wants_to_stop = False
        self.feeds: dict[str, AdditionFeed] = {}  # of the maps that are only added to
        self._moment = threading.local()
        self._decoders: dict[int, messages.MessageDecoder] = {}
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
        return next(self.all_decoded([record]))

    def all_decoded(self, records: Sequence[bytes]) -> Iterator[str | Record | None]:
        """Do so for many, in their order. Those of one format are decoded together."""
        numbers = list(map(_format_number, records))
        groups: dict[int, list[bytes]] = {number: [] for number in set(numbers)}
        for number, record in zip(numbers, records, strict=True):
            groups[number].append(record)
        decoded = {number: iter(self._of_format(number, group)) for number, group in groups.items()}
        return map(next, map(decoded.__getitem__, numbers))

    @property
    def longest_record(self) -> int:
        shapes = (message.shape for _, message in self._inventory.messages.values())
        return messages.VALUES_START + 8 * max(map(words_in, shapes), default=0)

    def format_of(self, record: bytes) -> messages.MessageFormat:
        number: int = _format_number(record)
        return list(self._inventory.messages.values())[number - 1][1]

    @contextmanager
    def holding_still(self) -> Iterator[None]:
        """Let this thread see the added-to maps of one moment."""
        self._moment.now = object()
        try:
            yield
        finally:
            self._moment.now = None

    def expect_changes(self) -> None:
        """Handlers may have run, so the next look-up must not share an earlier reading."""
        for feed in self.feeds.values():
            feed.expire()

    def meet_stacks_in_maps(self) -> None:
        """Look up each stack whose number is in the kernel's maps, which keeps its frames."""
        for use in self._inventory.maps.values():
            for side, shape in enumerate((use.key, use.value)):
                places = [*stack_places(shape)]
                for row in rows_of(self._raw[use.name], use) if places else ():
                    encoding.stacks_at(places, row[side], self._find_stack)

    def close(self) -> None:
        """The maps keep their entries."""
        with LOCK:
            for name, found in self.maps.items():
                if feed := self.feeds.pop(name, None):
                    found._feed = None
                    feed.close()
                else:
                    found._entries = dict(found._entries.items())
        if self.stacks:
            self.stacks.close()

    def _of_format(self, number: int, records: list[bytes]) -> Iterable[str | Record | None]:
        if number == messages.STOP:
            return map(self._note_stop, records)  # only once its turn has come
        if number not in self._decoders:
            self._decoders[number] = self.format_of(records[0]).decoder(self._find_stack)
        try:
            return self._decoders[number](records)
        except messages.FORMAT_ERRORS as error:
            if len(records) > 1:
                return map(self.decoded, records)
            place = self.format_of(records[0]).line.place
            warnings.warn(f"{place}: a line could not be formatted: {error}", BpfWarning, 1)
            return [None]

    def _note_stop(self, record: bytes) -> None:
        self.wants_to_stop = True

    def _find_stack(self, number: int) -> Stack:
        return self.stacks.find(number) if self.stacks else Stack(number, ())

    def _remember(self, value: object) -> None:
        if self.stacks:
            self.stacks.remember(value)

    def _connect(self, use: MapUse, target: ScriptMap[Any, Any]) -> None:
        first = {} if isinstance(target, Series) else dict(use.map.items())
        if use.is_only_added_to:
            target._entries.update(first)
            target._feed = self.feeds[use.name] = AdditionFeed(
                self._raw[use.name], use, target, self._find_stack,
                self._generations, lambda: getattr(self._moment, "now", None),
            )  # fmt: skip
        else:
            live = LiveEntries(self._raw[use.name], use, self._find_stack, self._remember)
            try:
                live.update(first)
            except UsageError as error:
                error.remedy = error.remedy or f"{use.name}.clear(), if an earlier session left it"
                raise
            target._entries = live
        self.maps[use.name] = target


def unattended(
    spec: ObjectSpec,
    raw: Mapping[str, RawMap],
    wait_for_programs: Callable[[], None],
) -> ScriptRun:
    """Connect the maps of an augmenter, whose messages nobody would read."""
    assert isinstance(spec.script, CompiledScript)
    roles = (role for each in spec.script.script.functions for role in roles_of(each))
    refs = (insn.ref for function in spec.functions.values() for insn in function.insns)
    if MapRef(EVENTS) in refs or any(isinstance(role, AtMoment) for role in roles):
        what = "an augmenter cannot print, emit, stop, or have plain functions"
        raise UsageError(what, "the tracer shows only calls", "augment(...), or `bpfload run`")
    return ScriptRun(spec.script.inventory, raw, wait_for_programs)
