"""Prints the steps of `bpfload step`: all at once, or as the user asks for them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bpfload.asm.printer import format_insn
from bpfload.cli.output import Output, Row
from bpfload.explain.text import PARTS, source_text
from bpfload.text import printable
from bpfload.vm import display
from bpfload.vm.display import Collected
from bpfload.vm.machine import Executed, Machine

_GENERATED, _REASONS_AT = ("probe", "calls"), 62  # the code that has no source to go by
_HELP = """\
s [N]          step once, or N times; so does an empty line
n              step over a call
c              continue to a breakpoint or the end
b PC           set or clear a breakpoint
l              list the instructions around this one
r              registers
stack          the stack
maps           the maps' entries
x PLACE [N]    N bytes at a number, or at a register such as r1 or r10-8
q              quit"""


class Stepper:
    def __init__(
        self, machine: Machine, steps: Iterator[Executed], out: Output, *, quiet: bool = False,
        entries: Callable[[], Iterable[Collected]] | None = None,
    ) -> None:  # fmt: skip
        self._entries = entries or partial(display.collected, machine, None)
        self._machine, self._steps, self._out, self._quiet = machine, steps, out, quiet
        self._breakpoints: set[int] = set()
        self._heading, self._source = PARTS["body"], ""

    def finish(self) -> bool:
        self._run_until(lambda: False)
        return True

    def converse(self) -> bool:
        """Gives whether the program ran to its end."""
        machine = self._machine
        self._out.aside(["h lists the commands"])
        while machine.frames:
            upcoming = machine.code.at.get(machine.pc)
            self._out.flush()
            prompt = f"({machine.pc}: {format_insn(upcoming[0]) if upcoming else ''}) "
            print(printable(prompt), end="", file=sys.stderr, flush=True)
            line = sys.stdin.readline()
            command, *words = line.split() or ["s"]
            if not line or command in ("q", "quit"):
                return False
            try:
                self._obey(command, words)
            except (ValueError, IndexError):
                self._out.aside([f"cannot read {line.strip()!r}; h lists the commands"])
        return True

    def _obey(self, command: str, words: list[str]) -> None:
        machine, depth = self._machine, len(self._machine.frames)
        if command in ("s", "step"):
            left = iter(range(int(words[0]) - 1 if words else 0))
            self._run_until(lambda: next(left, None) is None)
        elif command in ("n", "next"):
            self._run_until(lambda: len(machine.frames) <= depth)
        elif command in ("c", "continue"):
            self._run_until(lambda: machine.pc in self._breakpoints)
        elif command in ("b", "break"):
            self._breakpoints ^= {int(words[0])} & machine.code.at.keys()
            self._out.aside([f"breakpoints: {sorted(self._breakpoints)}"])
        elif command in ("l", "list"):
            near = ((pc, i) for pc, (i, _) in machine.code.at.items() if abs(pc - machine.pc) < 6)
            self._out.aside(
                f"{'>' if pc == machine.pc else ' '}{pc:3}  {format_insn(i)}" for pc, i in near
            )
        elif command in ("r", "registers"):
            self._out.aside(display.show_registers(machine))
        elif command == "stack":
            self._out.aside(display.show_stack(machine))
        elif command == "maps":
            self._out.aside(line for _, _, line in self._entries())
        elif command == "x":
            size = int(words[1], 0) if len(words) > 1 else 16
            self._out.aside(display.show_memory(machine.memory, self._address(words[0]), size))
        else:
            self._out.aside(_HELP.splitlines())

    def _address(self, place: str) -> int:
        address = 0
        for term in filter(None, place.replace("fp", "r10").replace("-", "+-").split("+")):
            address += (
                self._machine.registers[int(term[1:])] or 0 if term[0] == "r" else int(term, 0)
            )
        return address

    def _run_until(self, stop: Callable[[], bool]) -> None:
        before = tuple(self._machine.registers)
        for step in self._steps:
            if not self._quiet:
                self._out.results(map(_row, [step]), self._lines(step, before))
            before = step.registers
            if stop():
                return

    def _lines(self, step: Executed, before: tuple[int | None, ...]) -> Iterator[str]:
        part = step.insn.part
        heading = PARTS[part]
        if part == "calls":
            from bpfload.vm.one_call import ENTRY

            heading = "at the call's entry" if step.program == ENTRY else "at its return"
        if heading != self._heading:
            self._heading = heading
            yield f"-- {heading}"
        source = step.insn.source
        if source and source.line and source_text(source) != self._source:
            self._source = source_text(source)
            yield f"      # {self._source}"
        line = display.show_step(self._machine, before, step)
        yield f"{line:<{_REASONS_AT}}  # {step.insn.why}" if part in _GENERATED else line


def _row(step: Executed) -> Row:
    return {
        "kind": "step", "pc": step.pc, "text": format_insn(step.insn), "registers": step.registers,
        "program": step.program, "why": step.insn.why,
        "writes": [{"address": at, "bytes": data.hex()} for at, data in step.writes],
    }  # fmt: skip
