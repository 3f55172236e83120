"""Walks a copy of a user stack by the rules in .eh_frame, which need no frame pointers.

Registers go by their DWARF numbers. The CFA is the stack pointer just before the call that made a
frame. Most frames follow one pattern, the CFA at a distance from the stack or frame pointer, and
take a short way, in native/unwind.c, that tracks those two registers only.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bpfload._native import unwind_samples, walk_stack
from bpfload.formats.elf.file import ElfFile
from bpfload.perfdata import attr as a
from bpfload.perfdata.attr import Event
from bpfload.perfdata.records import PROT_EXEC
from bpfload.perfdata.samples import ABI_64, COMMON, CONTEXT_USER, Sample
from bpfload.stacks import procfs
from bpfload.stacks.binary import MappedFile
from bpfload.stacks.expressions import evaluate
from bpfload.stacks.processes import AddressSpace
from bpfload.stacks.symbolizer import Symbolizer
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.formats.dwarf.frame_entries import UnwindRow, UnwindRule

MOST_FRAMES = 1024  # as in native/unwind.c
_MOST_STEPS = 1 << 17
_FARTHEST = 1 << 30  # of a step's offsets, which must fit a C long
_WITH_COPY = COMMON | a.CALLCHAIN | a.REGS_USER | a.STACK_USER
_word = struct.Struct("<Q").unpack_from


class UnwindRegisters(NamedTuple):
    dwarf_numbers: Mapping[int, int]  # by bit in perf's register mask
    pc: int
    sp: int
    fp: int
    link: int  # the register that holds the return address, if the stack does not
    code_mask: int  # the other bits of a return address are its signature

    @property
    def register_mask(self) -> int:
        return sum(1 << bit for bit in self.dwarf_numbers)


_X86_NUMBERS = dict(enumerate((0, 3, 2, 1, 4, 5, 6, 7, 16))) | {n + 8: n for n in range(8, 16)}
MACHINES = {  # by the name of an Arch
    "x86_64": UnwindRegisters(_X86_NUMBERS, 16, 7, 6, -1, (1 << 64) - 1),
    "arm64": UnwindRegisters({n: n for n in range(33)}, 32, 31, 29, 30, (1 << 48) - 1),
}


class _Step(NamedTuple):
    """How to get from one frame to its caller's. native/unwind.c reads all but the row."""

    kind: int
    has_rules: bool = True  # if not, the frame pointer is tried
    from_fp: bool = False
    distance: int = 0  # to the CFA, from which the next two count
    return_at: int = 0
    fp_at: int = 0  # 0 if the frame pointer is unchanged
    row: UnwindRow | None = None


_SHORT, _GENERAL, _OUTERMOST, _NOT_CODE = range(4)
_NEEDS_MORE, _COMPLETE, _BROKEN, _OUT_OF_STACK = range(4)  # how the short way ends
_BY_FRAME_POINTER = _Step(_SHORT, False, True, 16, -8, -16)


class Unwound(NamedTuple):
    chain: list[int]  # in perf's form, starting with its marker
    complete: bool  # whether it reaches the thread's first function
    out_of_stack: bool = False  # a larger copy would have gone further
    bounds: Sequence[int] = ()  # the stack pointer, and then each frame's CFA


class Rewritten(NamedTuple):
    samples: bytes
    sample_count: int
    too_deep: int  # how many of them a larger copy would have taken further
    end: int  # of those that they were made from


def full_copy(stack_size: int) -> int:
    """A copy with fewer bytes reached the end of the stack, or a page that was not in memory."""
    return stack_size // 2


class Unwinder:
    def __init__(self, symbolizer: Symbolizer, machine: UnwindRegisters) -> None:
        self._processes, self._finder = symbolizer.processes, symbolizer.finder
        self.machine = machine
        self._layouts: dict[int, list[int]] = {}
        self._places: dict[int, tuple[int, ...]] = {}
        self._steps: dict[tuple[object, int], _Step] = {}

    def call_chain(self, sample: Sample) -> tuple[tuple[int, ...], Unwound]:
        """The sample's chain with its user part filled in, and how the unwinding went."""
        layout = self._layout(sample.event.attr.regs_user)
        registers = dict(zip(layout, sample.registers, strict=False))
        stack = sample.user_stack if sample.register_abi == ABI_64 else b""
        user, kernel = self.unwind(sample.pid, registers, stack), sample.callchain
        if CONTEXT_USER in kernel and user.chain:
            kernel = kernel[: kernel.index(CONTEXT_USER)]
        return (*kernel, *user.chain), user

    def unwind(self, pid: int, registers: Mapping[int, int], stack: bytes) -> Unwound:
        """`stack` is the memory from the stack pointer up."""
        if self.machine.pc not in registers or self.machine.sp not in registers:
            return Unwound([], True)
        space = self._processes.space(pid)
        machine = self.machine
        start = [registers.get(n, 0) for n in (machine.pc, machine.sp, machine.fp, machine.link)]
        find_step = partial(self._step, space)
        ending, chain, bounds = walk_stack(space.steps, find_step, machine.code_mask, start, stack)
        if ending == _NEEDS_MORE:
            cfas = [registers[machine.sp]]
            return self._fully(space, registers, stack, cfas)._replace(bounds=cfas)
        addresses = [CONTEXT_USER, *_words(chain)]
        return Unwound(addresses, ending == _COMPLETE, ending == _OUT_OF_STACK, _words(bounds))

    def rewritten(self, event: Event, pid: int, data: bytes, start: int, end: int) -> Rewritten:
        """Do what `call_chain` and `samples.encode` would, for some of one process's samples.

        It stops at the first that needs the long way.
        """
        attr, space = event.attr, self._processes.space(pid)
        if attr.sample_type != _WITH_COPY:
            return Rewritten(b"", 0, 0, start)
        places = self._places.get(attr.regs_user) or self._find_places(attr.regs_user)
        steps = space.steps, partial(self._step, space), self.machine.code_mask
        facts = event.ids[0], full_copy(attr.stack_user)
        return Rewritten(*unwind_samples(*steps, places, data, (start, end), *facts))

    def _layout(self, mask: int) -> list[int]:
        """The DWARF number of each of a sample's registers."""
        if mask not in self._layouts:
            bits = (bit for bit in range(64) if mask >> bit & 1)
            self._layouts[mask] = [self.machine.dwarf_numbers.get(bit, -1) for bit in bits]
        return self._layouts[mask]

    def _find_places(self, mask: int) -> tuple[int, ...]:
        """How many registers a sample has, and where four of them are. One it lacks lies beyond."""
        layout, machine = self._layout(mask), self.machine
        wanted = machine.pc, machine.sp, machine.fp, machine.link
        found = (layout.index(n) if n in layout and n >= 0 else len(layout) for n in wanted)
        self._places[mask] = len(layout), *found
        return self._places[mask]

    def _fully(
        self, space: AddressSpace, start: Mapping[int, int], stack: bytes, bounds: list[int]
    ) -> Unwound:
        machine, registers = self.machine, dict(start)
        base, place = registers[machine.sp], registers[machine.pc]
        chain = [CONTEXT_USER, place]

        def read(address: int) -> int:
            if not 0 <= address - base <= len(stack) - 8:
                raise _Beyond if address >= base else IndexError
            return int(_word(stack, address - base)[0])

        def value(rule: UnwindRule, cfa: int | None) -> int:
            if rule.kind == "register":
                return registers[rule.register] + rule.offset
            if rule.kind in ("offset", "val_offset") and cfa is not None:
                result = cfa + rule.offset
            else:
                result = evaluate(rule.expression, [] if cfa is None else [cfa], registers, read)
            return result if cfa is None or rule.kind.startswith("val_") else read(result)

        def caller(row: UnwindRow | None) -> dict[int, int]:
            if row is None:
                fp = registers[machine.fp]
                return {machine.pc: read(fp + 8), machine.sp: fp + 16, machine.fp: read(fp)}
            cfa = value(row.cfa, None)
            restored = {**registers, machine.sp: cfa}
            for number, rule in row.registers.items():
                try:
                    if rule.kind != "same":
                        restored[number] = value(rule, cfa)
                except LookupError as error:
                    if number == row.return_register:
                        raise
                    if rule.kind != "offset" or isinstance(error, _Beyond):
                        restored.pop(number, None)
            restored[machine.pc] = restored[row.return_register]
            return restored

        while len(chain) < MOST_FRAMES:
            step = space.steps.get(place) or self._step(space, place)
            if step.kind in (_OUTERMOST, _NOT_CODE):
                return _stopped(chain, step.kind)
            try:
                before, registers = registers, caller(step.row)
            except LookupError as error:
                return Unwound(chain, False, bool(step.row) and isinstance(error, _Beyond))
            pc = registers[machine.pc] = registers[machine.pc] & machine.code_mask
            bounds.append(registers.get(machine.sp, 0))
            progress = bounds[-1] - before[machine.sp]
            if not pc or progress < 0 or (not progress and pc == before[machine.pc]):
                return Unwound(chain, not pc)
            if step.row and step.row.is_signal:
                # Neither the handler's return address nor the interrupted one follows a call.
                chain[-1:] = CONTEXT_USER, chain[-1], CONTEXT_USER, pc
                place = pc
            else:
                chain.append(pc)
                place = pc - 1
        return Unwound(chain, False)

    def _step(self, space: AddressSpace, address: int) -> _Step:
        mapping = space.mappings.at(address)
        if mapping is None or not mapping.prot & PROT_EXEC:
            return _Step(_NOT_CODE)
        binary, step = self._finder.find(mapping), _BY_FRAME_POINTER
        if binary:
            key = (binary, address - mapping.address + mapping.offset)
            if key not in self._steps:
                if len(self._steps) >= _MOST_STEPS:
                    self._steps.clear()
                self._steps[key] = self._classify(binary.unwind_row(key[1]))
            step = self._steps[key]
        self._processes.make_room()
        space.steps[address] = step
        return step

    def _classify(self, row: UnwindRow | None) -> _Step:
        if row is None:
            return _BY_FRAME_POINTER
        machine, cfa = self.machine, row.cfa
        returns, fp = row.registers.get(row.return_register), row.registers.get(machine.fp)
        if returns and returns.kind == "undefined":
            return _Step(_OUTERMOST)
        if (
            row.is_signal
            or cfa.kind != "register"
            or cfa.register not in (machine.sp, machine.fp)
            or machine.sp in row.registers
            or any(
                r and r.kind != "same" and (r.kind != "offset" or not r.offset)
                for r in (returns, fp)
            )
        ):
            return _Step(_GENERAL, row=row)
        return_at, fp_at = (r.offset if r and r.kind == "offset" else 0 for r in (returns, fp))
        if max(map(abs, (cfa.offset, return_at, fp_at))) > _FARTHEST:
            return _Step(_GENERAL, row=row)
        return _Step(_SHORT, True, cfa.register == machine.fp, cfa.offset, return_at, fp_at, row)


def warm_up() -> None:
    """Import and prepare what the first unwinding would, by reading one of the vDSO's rules."""
    if image := procfs.own_vdso():
        file = ElfFile(image)
        for symbol in [s for s in file.symbols("SHT_DYNSYM") if s.size][:1]:
            MappedFile(file, "the vDSO").unwind_row(file.file_offset(symbol.value) or 0)


class _Beyond(IndexError):
    """An address lies above the copy of the stack."""


def _words(data: bytes) -> list[int]:
    return memoryview(data).cast("Q").tolist()


def _stopped(chain: list[int], kind: int) -> Unwound:
    # A return address outside all code was a wrong guess, and is not shown.
    return Unwound(
        chain[:-1] if kind == _NOT_CODE and len(chain) > 2 else chain, kind == _OUTERMOST
    )
