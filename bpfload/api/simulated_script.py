"""The Python side of a script whose handlers run in the interpreter."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from bpfload.errors import UsageError
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.mishaps import mishaps_in
from bpfload.lang.values import Record
from bpfload.objects.spec import MISHAPS
from bpfload.script.compiler import made_up
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.compiler.inventory import EVENTS
from bpfload.script.messages import RESULT
from bpfload.script.running import ScriptRun
from bpfload.vm.launch import Launcher
from bpfload.vm.maps import SimulatedMap, SimulatedVariables


class SimulatedScript:
    """Its maps are copies of the script's, so one test leaves nothing behind for the next."""

    def __init__(self, launcher: Launcher) -> None:
        script = launcher.spec.script
        assert isinstance(script, CompiledScript)
        self._launcher, self._types = launcher, script.parameter_types
        self._raw = {name: _Bytes(found) for name, found in launcher.machine.maps.items()}
        self._run = ScriptRun(script.inventory, self._raw, lambda: None, copies=True)
        self.variables = SimulatedVariables(launcher.spec.variables, launcher.machine.maps)
        self.maps, self._events, self._line = self._run.maps, list[Record](), ""

    def context(
        self, handler: str, values: Sequence[object], named: Mapping[str, object]
    ) -> bytes | None:
        """Give None for a tail call's target, which has its point's own context."""
        if handler not in self._types:
            return None
        return made_up.context_for(self._types[handler], values, named, self._launcher.put)

    def messages(self) -> list[str | Record]:
        """Take the texts that have been printed, and the events, in their order."""
        ring = self._launcher.machine.maps[EVENTS]
        records, ring.queue = ring.queue, []
        self._run.expect_changes()
        return [each for each in map(self._run.decoded, records) if each is not None]

    def deliver(self) -> object:
        """Add the printed lines to the interpreter's, keep the events, and give the result."""
        result = None
        for message in self.messages():
            if isinstance(message, str):
                *lines, self._line = (self._line + message).split("\n")
                self._launcher.helpers.printed += lines
            elif RESULT in message:
                result = message[RESULT]
            else:
                self._events.append(message)
        return result

    def take_events(self) -> list[Record]:
        events, self._events = self._events, []
        return events

    def gaps(self) -> list[Gap]:
        return mishaps_in(self._launcher.spec, self._raw[MISHAPS].lookup(bytes(4)) or b"")


class _Bytes:
    """One of the interpreter's maps, with the methods of one of the kernel's."""

    def __init__(self, found: SimulatedMap) -> None:
        self._map = found

    def lookup(self, key: bytes) -> bytes | None:
        region = self._map.lookup(key)
        return bytes(region.data) if region else None

    def update(self, key: bytes, value: bytes) -> None:
        if error := self._map.update(key, value):
            raise UsageError(f"cannot write to map {self._map.spec.name!r}", os.strerror(-error))

    def delete(self, key: bytes) -> bool:
        return not self._map.delete(key)

    def batches(self, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
        for key, value in list(self._map.raw_items()):
            if delete:
                self._map.delete(key)
            yield key, value
