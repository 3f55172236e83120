"""Runs the functions of a script that are no handlers, and prints what the handlers send."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, NoReturn

from bpfload.errors import UsageError
from bpfload.lang.values import Record
from bpfload.script import messages
from bpfload.script.compiler.inventory import Inventory
from bpfload.script.decorators import AtMoment, roles_of
from bpfload.script.maps import Stats
from bpfload.script.running import ScriptRun
from bpfload.script.source import raised_in
from bpfload.script.vocabulary import EVENT_SINK, StopTracing


class PlainFunctions:
    """They share the handlers' global numbers. `take` gets each batch of events for the user."""

    def __init__(
        self,
        functions: Iterable[FunctionType],
        run: ScriptRun,
        inventory: Inventory,
        variables: Any,
        take: Callable[[list[Record]], None],
    ) -> None:
        self._run, self._variables, self._take = run, variables, take
        self.events_taken = 0
        self._check_constants = inventory.check_constants
        self._shared = {use.name: use.outer for use in inventory.variables.values()}
        self._shapes = {use.name: use.shape for use in inventory.variables.values()}
        self._only_added_to = {
            name
            for name, outer in self._shared.items()
            if not any(source.replaces(outer.name) for source in inventory.sources.values())
        }
        self._moments = [
            (f, role) for f in functions for role in roles_of(f) if isinstance(role, AtMoment)
        ]
        self._for_events = self._at("event")
        self._due: dict[tuple[FunctionType, AtMoment], float] = {}
        self._has_started = self._has_ended = self._has_had_enough = False

    @property
    def exist(self) -> bool:
        return bool(self._moments)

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
        self._has_had_enough = False
        if not self._has_started:
            self._has_started = True
            for function in self._at("start"):
                self._call(function)

    def begin_intervals(self) -> None:
        now = time.monotonic()
        self._due = self._due or {
            pair: now + pair[1].seconds for pair in self._moments if pair[1].seconds
        }

    def deliver(self, records: Sequence[bytes], after_call: Callable[[], None]) -> None:
        """Print the lines, and give the events to their functions, or else to `take`, in order."""
        events, lines = list[Record](), list[str]()
        for message in () if self._has_had_enough else self._run.all_decoded(records):
            if isinstance(message, str):
                if events:
                    self._hand_over(events)
                    events = []
                lines.append(message)
            elif message is not None:
                if lines:
                    sys.stdout.write("".join(lines))
                    lines.clear()
                if not self._for_events:
                    events.append(message)
                    continue
                for function in self._for_events:
                    self._has_had_enough |= not self._call(function, message)
                if self._has_had_enough:
                    return
                after_call()  # a batch may take long
        if lines:
            sys.stdout.write("".join(lines))
        if events:
            self._hand_over(events)

    def run_due(self) -> None:
        for (function, role), due in self._due.items():
            if (now := time.monotonic()) >= due and not self._run.wants_to_stop:
                self._due[function, role] += role.seconds * ((now - due) // role.seconds + 1)
                for name, feed in self._run.feeds.items():
                    if feed.has_turned and isinstance(self._run.maps[name], Stats):
                        feed.turn()  # so that later extremes are not mixed with those it drains
                self._call(function)

    def end(self) -> None:
        if self._has_started and not self._has_ended:
            self._has_ended, self._due = True, {}
            self._fetch_variables()
            for function in self._at("end"):
                self._call(function)

    def _hand_over(self, events: list[Record]) -> None:
        self.events_taken += len(events)
        self._take(events)

    def _at(self, moment: str) -> list[FunctionType]:
        return [function for function, role in self._moments if role.moment == moment]

    def _fetch_variables(self) -> dict[str, int]:
        values = {name: self._variables[name] for name in self._shared}
        for name, value in values.items():
            self._shared[name].set(value)
        return values

    def _store_variables(self, before: dict[str, int]) -> None:
        """What handlers have added during the call counts as added after it."""
        for name, old in before.items():
            new, low, high = self._shared[name].get(), *self._shapes[name][:2]
            if new != old and not (isinstance(new, int) and low <= new <= high):
                cause = f"handlers share it, as a whole number from {low} to {high}"
                raise UsageError(f"{name} cannot be {new!r}", cause)
            if new != old and name in self._only_added_to:
                self._variables.add(name, new - old)
            elif new != old:
                self._variables[name] = new

    def _call(self, function: FunctionType, *arguments: object) -> bool:
        """Say whether it has returned, and not called `stop`."""
        before, pid = self._fetch_variables(), os.getpid()
        sink = EVENT_SINK.set(lambda fields: self._hand_over([messages.plain_event(fields)]))
        try:
            try:
                with self._run.holding_still():
                    function(*arguments)
            except BaseException as error:
                if os.getpid() != pid:
                    _end_child(error)
                raise
            finally:
                if os.getpid() != pid:
                    _end_child(None)
                self._store_variables(before)
            self._check_constants()
        except StopTracing:
            self._run.wants_to_stop = True
            return False
        except (BrokenPipeError, SystemExit):
            self._run.wants_to_stop = self._has_had_enough = True
            raise
        except Exception as error:
            self._run.wants_to_stop = self._has_had_enough = self._has_ended = True
            raise raised_in(function.__code__.co_filename, error) from error
        finally:
            EVENT_SINK.reset(sink)
        return True


def _end_child(error: BaseException | None) -> NoReturn:
    """A forked child shares the buffer and the probes, so it must not go on as their owner."""
    status = 1
    try:
        if error is None or isinstance(error, StopTracing):
            status = 0
        elif not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        elif isinstance(error.code, int | None):
            status = error.code or 0
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(status)
