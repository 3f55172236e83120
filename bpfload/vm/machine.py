"""Runs instructions one at a time, with the meanings that the instruction table gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import positions, signed
from bpfload.asm.insn import Insn, SourceLine
from bpfload.asm.printer import format_insn, helper_name
from bpfload.asm.refs import ExternRef, KernelRef, MapRef, MapValueRef, Poison
from bpfload.asm.table import Form, form_of
from bpfload.objects.spec import MapSpec
from bpfload.tuples import NamedTuple
from bpfload.vm.maps import SimulatedMap
from bpfload.vm.memory import BYTE_ORDER, Fault, Memory, Region

DEFAULT_LIMIT = 1_000_000
MAX_FRAMES, MAX_TAIL_CALLS = 8, 33
MASK = (1 << 64) - 1
_FRAME_POINTER = 10
_FUNCTIONS = 0xF000_0000_0000  # a callback's address is this plus its slot


class LinkedCode:
    """A program whose jumps and calls have their distances."""

    def __init__(self, name: str, insns: Sequence[Insn]) -> None:
        self.name = name
        slots = zip(positions(insns), insns, strict=False)
        self.at = {slot: (insn, form_of(insn)) for slot, insn in slots}

    def source_of(self, pc: int) -> SourceLine | None:
        before = [insn.source for slot, (insn, _) in self.at.items() if slot <= pc]
        return next((source for source in reversed(before) if source and source.line), None)


class Executed(NamedTuple):
    program: str
    pc: int
    insn: Insn
    registers: tuple[int | None, ...]  # afterwards; None where a register holds nothing
    writes: tuple[tuple[int, bytes], ...]
    notes: tuple[str, ...]


class _Frame(NamedTuple):
    stack: Region
    return_to: int
    saved: list[int | None]
    # Where a helper made the call: takes the callback's r0, and gives the helper's, or None.
    resume: Callable[[int], int | None] | None


# Takes the machine, and gives r0; or None, once it has sent control elsewhere.
HelperFunction = Callable[["Machine"], "int | None"]


class Machine:
    """Maps last from one run to the next. `helpers` go by name, such as "bpf_tail_call"."""

    def __init__(
        self, helpers: Mapping[str, HelperFunction], maps: Mapping[str, MapSpec] = {}
    ) -> None:
        self.helpers, self.memory = dict(helpers), Memory()
        self.maps = {name: SimulatedMap(spec, self.memory) for name, spec in maps.items()}
        self.tail_calls: dict[tuple[str, int], LinkedCode] = {}
        self.packet = b""
        self.registers: list[int | None] = [None] * 11
        self.notes: list[str] = []
        self.frames: list[_Frame] = []
        self.code, self.pc, self.result = LinkedCode("", ()), 0, 0
        self._stacks: list[Region] = []
        self._next = self._tail_count = 0

    def start(self, code: LinkedCode, *arguments: int) -> None:
        self.frames, self._tail_count = [], 0
        self.code, self.pc = code, 0
        self._push(0, arguments, None)

    def steps(self, limit: int = DEFAULT_LIMIT) -> Iterator[Executed]:
        for _ in range(limit):
            yield self.step()
            if not self.frames:
                return
        raise Fault(
            f"stopped after {limit} steps, at instruction {self.pc}",
            "the program may be in a loop that never ends",
            "a higher step limit",
        )

    def run(self, code: LinkedCode, *arguments: int, limit: int = DEFAULT_LIMIT) -> int:
        self.start(code, *arguments)
        for _ in self.steps(limit):
            pass
        return self.result

    def step(self) -> Executed:
        code, pc = self.code, self.pc
        if pc not in code.at:
            raise Fault("the program has no instructions", remedy="r0 = 0; exit")
        insn, form = code.at[pc]
        self.memory.writes.clear()
        self.notes.clear()
        self._next = pc + insn.slots
        try:
            if isinstance(insn.ref, Poison):
                raise Fault(*insn.ref)
            if form is None:
                raise Fault("these bits are not an instruction")
            getattr(self, "_" + form.action)(insn, form)
            if self.frames and self._next not in self.code.at:
                past = "the program runs past its end", "", "finish every path with exit"
                wild = f"the jump leads to {self._next}", "no instruction starts there"
                raise Fault(*(past if self._next == pc + insn.slots else wild))
        except Fault as fault:
            source = code.source_of(pc)
            place = f" ({source.place})" if source else ""
            fault.where.insert(0, f"instruction {pc}, `{format_insn(insn)}`{place}")
            raise
        self.pc = self._next
        changes = tuple(self.memory.writes), tuple(self.notes)
        return Executed(code.name, pc, insn, tuple(self.registers), *changes)

    def get(self, register: int) -> int:
        value = self.registers[register]
        if value is None:
            what = f"r{register} holds no value"
            if 1 <= register <= 5:
                cause = "nothing has set it, or a call has clobbered it"
                raise Fault(what, cause, "keep values in r6 to r9 across calls")
            raise Fault(what, "nothing has set it", "set it first")
        return value

    def map_in(self, register: int) -> SimulatedMap:
        address = self.get(register)
        for found in self.maps.values():
            if found.address == address:
                return found
        raise Fault(f"r{register} is not a map", f"it holds {self.memory.describe(address)}")

    def call_back(
        self, function: int, arguments: Sequence[int], resume: Callable[[int], int | None]
    ) -> None:
        if function - _FUNCTIONS not in self.code.at:
            raise Fault(f"the callback {function:#x} is not a function")
        self._push(self._next, arguments, resume)
        self._next = function - _FUNCTIONS

    def tail_call(self, code: LinkedCode, context: int) -> bool:
        """Replace the running function, unless too many tail calls have been made."""
        if self._tail_count >= MAX_TAIL_CALLS:
            return False
        self._tail_count += 1
        frame, caller = self.frames.pop(), self.code

        def go_back(result: int) -> int | None:
            self.code = caller
            return frame.resume(result) if frame.resume else result

        self.registers[6:] = frame.saved
        self._push(frame.return_to, [context], go_back)
        self.code, self._next = code, 0
        return True

    def _push(
        self,
        return_to: int,
        arguments: Sequence[int | None],
        resume: Callable[[int], int | None] | None,
    ) -> None:
        depth = len(self.frames)
        if depth == MAX_FRAMES:
            raise Fault(f"calls are nested more than {MAX_FRAMES} deep", "BPF has no recursion")
        if depth == len(self._stacks):
            name = f"fp{depth}" if depth else "fp"
            self._stacks.append(self.memory.allocate(name, bytes(op.STACK_SIZE)))
        stack = self._stacks[depth]
        stack.origin, stack.gone, stack.written = stack.end, "", bytearray(op.STACK_SIZE)
        stack.data[:] = stack.written
        self.frames.append(_Frame(stack, return_to, self.registers[6:], resume))
        self.registers = [None, *arguments, *[None] * (9 - len(arguments)), stack.end]

    def _set(self, register: int, value: int, width: int = 64) -> None:
        if register == _FRAME_POINTER:
            raise Fault(
                "r10 is read-only", "it is the frame pointer", "copy it, and change the copy"
            )
        self.registers[register] = value & (1 << width) - 1

    def _returned(self, result: int) -> None:
        self.registers[:6] = [result & MASK, *[None] * 5]

    def _compute(self, insn: Insn, form: Form, left: int) -> int:
        right = self.get(insn.src) if insn.opcode & op.X else insn.imm
        if form.signed:
            return form.compute(signed(left, form.width), signed(right, form.width))
        return form.compute(left % (1 << form.width), right % (1 << form.width))

    def _arithmetic(self, insn: Insn, form: Form) -> None:
        left = 0 if insn.opcode & op.OPERATION_MASK == op.MOV else self.get(insn.dst)
        self._set(insn.dst, self._compute(insn, form, left), form.width)

    def _swap(self, insn: Insn, form: Form) -> None:
        swaps = insn.opcode != op.ALU | op.END | op.K  # all but le16, le32 and le64
        value = self.get(insn.dst)
        self._set(insn.dst, form.compute(value, form.width) if swaps else value, form.width)

    def _load_wide(self, insn: Insn, form: Form) -> None:
        ref = insn.ref
        if isinstance(ref, MapRef):
            value = self.maps[ref.name].address
        elif isinstance(ref, MapValueRef) and (region := self.maps[ref.map].lookup(bytes(4))):
            value = region.start + ref.offset
        elif insn.src == op.PSEUDO_FUNC:
            value = _FUNCTIONS + self.pc + 1 + signed(insn.imm, 32)
        elif insn.src or ref:
            raise Fault("only a running kernel can supply this address")
        else:
            value = insn.imm
        self._set(insn.dst, value)

    def _read(self, address: int, form: Form) -> int:
        data = self.memory.read(address & MASK, form.width // 8)
        return int.from_bytes(data, BYTE_ORDER, signed=form.signed)

    def _write(self, address: int, form: Form, value: int) -> None:
        data = (value % (1 << form.width)).to_bytes(form.width // 8, BYTE_ORDER)
        self.memory.write(address & MASK, data)

    def _load(self, insn: Insn, form: Form) -> None:
        self._set(insn.dst, self._read(self.get(insn.src) + insn.offset, form))

    def _load_packet(self, insn: Insn, form: Form) -> None:
        index = self.get(insn.src) if insn.opcode & op.MODE_MASK == op.IND else 0
        at, size = signed(index + insn.imm, 32), form.width // 8
        if 0 <= at <= len(self.packet) - size:
            self._returned(int.from_bytes(self.packet[at : at + size], "big"))
        else:
            self.notes.append("outside the packet: the function returns 0")
            self._returned(0)
            self._exit(insn, form)

    def _store(self, insn: Insn, form: Form) -> None:
        value = self.get(insn.src) if insn.opcode & op.CLASS_MASK == op.STX else insn.imm
        self._write(self.get(insn.dst) + insn.offset, form, value)

    def _atomic(self, insn: Insn, form: Form) -> None:
        address, compares = self.get(insn.dst) + insn.offset, insn.imm == op.CMPXCHG
        old, operand = self._read(address, form), self.get(insn.src)
        if not compares or old == self.get(0) % (1 << form.width):
            self._write(address, form, form.compute(old, operand))
        if insn.imm & op.FETCH:
            self._set(0 if compares else insn.src, old)

    def _branch(self, insn: Insn, form: Form) -> None:
        taken = self._compute(insn, form, self.get(insn.dst))
        self._next += insn.offset if taken else 0
        self.notes.append("taken" if taken else "not taken")

    def _goto(self, insn: Insn, form: Form) -> None:
        self._next += insn.imm if insn.opcode == op.JUMP_LONG else insn.offset

    def _may_goto(self, insn: Insn, form: Form) -> None:
        self.notes.append("not taken: the kernel's budget is far above the step limit")

    def _call(self, insn: Insn, form: Form) -> None:
        if isinstance(insn.ref, KernelRef | ExternRef):
            self._call_helper(insn.ref.name)
        elif insn.src == op.PSEUDO_CALL:
            self._push(self._next, self.registers[1:6], None)
            self._next += insn.imm
        else:
            self._call_helper(f"kfunc {insn.imm}" if insn.src else _helper(insn.imm))

    def _call_register(self, insn: Insn, form: Form) -> None:
        self._call_helper(_helper(self.get(insn.dst)))

    def _call_helper(self, name: str) -> None:
        if name not in self.helpers:
            remedy = "in a test, supply it: Sandbox(..., helpers={NAME: function})"
            raise Fault(f"the interpreter does not have {name}", remedy=remedy)
        if (result := self.helpers[name](self)) is not None:
            self._returned(result)

    def _exit(self, insn: Insn, form: Form) -> None:
        # Only the program's own result must be set: a function may return void.
        result = self.get(0) if len(self.frames) == 1 else self.registers[0]
        frame = self.frames.pop()
        if not self.frames:
            self.result = result or 0
            return
        frame.stack.gone = "the function that owned this stack frame has returned"
        self.registers, self._next = [result, *[None] * 5, *frame.saved], frame.return_to
        if frame.resume and (result := frame.resume(result or 0)) is not None:
            self._returned(result)

    def _cast(self, insn: Insn, form: Form) -> None:
        raise Fault("the interpreter has no arenas")


def _helper(number: int) -> str:
    return helper_name(number) or f"helper {number}"
