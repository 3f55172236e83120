"""Shows a program whose probes have moved the registers as they were at the places that it named.

Code in front of the program works out each such register that it reads, and leaves that on the
stack, where the program then looks. Sites share the program, so the top of each site's cookie tells
how it has moved: by how many bytes, over how much new stack, and over which other changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from bpfload.asm.builder import FP, R0, R1, R2, R3, R6, U64, Address, Listing, expanded
from bpfload.asm.insn import Function, Insn, calls_helper
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.asm.refs import PYTHON_STACK, WALKER_STACK_SIZE, Label
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.bpf import AttachType
from bpfload.formats.abi.helpers import Helper
from bpfload.objects.hooks import Uprobe
from bpfload.planner.context import Read, context_use
from bpfload.planner.drafts import Draft
from bpfload.planner.program import prepend
from bpfload.planner.stack_depth import frame_size
from bpfload.sites.code.moves import Holder, Move
from bpfload.target import Target

# These see the registers for themselves, or act on the program at that very instruction.
_PINNING = (
    Helper.get_stack, Helper.get_stackid, Helper.get_task_stack, Helper.task_pt_regs,
    Helper.probe_write_user, Helper.send_signal, Helper.send_signal_thread,
)  # fmt: skip
_ASKING = Helper.get_attach_cookie, Helper.get_func_ip
_RECIPE_SHIFT, _STACK_SHIFT, _STEP_SHIFT = 40, 48, 56  # in the cookie; each has a byte
_MOST_RECIPES = 64
_COOKIE, _STEP = "cookie", "step"  # the slots that hold no register
_LATER_SLOT = 8  # the reading of a cookie from its definition takes one more
_FRAME_UNIT = 32  # the verifier rounds each function's frame up to this

# Where the other registers are, beside the instruction and stack pointers.
_Recipe = tuple[tuple[str, Holder], ...]


class RegisterUse:
    """What one program sees of the registers, and so which moves it can be kept from seeing."""

    def __init__(self, draft: Draft, target: Target) -> None:
        self._draft, self._target, arch = draft, target, target.arch
        self._arch, self._pointers = arch, (arch.instruction_pointer, arch.stack_pointer)
        self._entry, *self._callees = draft.functions
        is_session = draft.kind.attach_type == AttachType.TRACE_UPROBE_SESSION
        is_pinned = is_session or calls_helper(draft.functions, *_PINNING)
        use = None if is_pinned else context_use(draft.functions)
        self._is_pinned, self._unwinds = use is None, False
        self._asks_address = calls_helper(draft.functions, Helper.get_func_ip)
        self._reads: dict[int, tuple[str, int]] = {}  # by instruction: the register, and its byte
        self._fixed: set[str] = set()  # those that it reads in a way that cannot be redirected
        whole = Read(0, arch.pt_regs_size)
        for (function, index), read in use.reads.items() if use else ():
            names = _registers_in(read, arch)
            is_first = function == self._entry.name
            if is_first and len(names) == 1:
                self._reads[index] = names[0], read.offset - arch.pt_regs[names[0]]
            elif is_first and read == whole and self._entry.insns[index].part == "probe":
                self._unwinds = True  # see stack_capture.py
            else:
                self._fixed.update(names)
        self._read = {name for name, _ in self._reads.values()}
        # A query's program has code for each site, and its points say what their own part reads.
        shared = (self._reads[i] for i in self._reads if self._entry.insns[i].part != "probe")
        self._read_everywhere = {name for name, _ in shared}
        self._recipes: dict[_Recipe, int] = {(): 0}
        self._restored: set[str] = set()

    def allows(self, move: Move, point: Uprobe) -> bool:
        if self._is_pinned or point.force or point.semaphore:
            return False
        if point.is_return:  # the kernel is only to find the return address where it was
            return move.keeps_return(self._arch) and not self._asks_address
        if not move.keeps(self._fixed) or (self._unwinds and not move.unwinds_alike(self._arch)):
            return False
        changed = self._changed(move, point)
        if not (changed or self._asks_address):
            return True
        if not (move.can_restore(changed) and self._can_tag):
            return False
        has_room = (
            len(self._recipes) < _MOST_RECIPES or self._recipe(move, changed) in self._recipes
        )
        return has_room and self._stack_used(move, changed) in range(0, 8 * 256, 8)

    def tag(self, move: Move, point: Uprobe) -> int:
        """Note a move that it allows, and give the top of the point's cookie."""
        changed = self._changed(move, point) | ({_STEP} if self._asks_address else set())
        if point.is_return or not changed:
            return 0
        self._restored |= changed
        recipe = self._recipes.setdefault(self._recipe(move, changed), len(self._recipes))
        step = move.step if changed & {_STEP, self._arch.instruction_pointer} else 0
        words = self._stack_used(move, changed) // 8
        return step << _STEP_SHIFT | words << _STACK_SHIFT | recipe << _RECIPE_SHIFT

    def restoring(self) -> Sequence[Function]:
        """The program's functions, for those tags."""
        if not self._restored:
            return self._draft.functions
        names = enumerate((_COOKIE, *sorted(self._restored)), 1)
        slots = {name: FP[-self._frame - 8 * number] for number, name in names}

        def redirected(index: int, insn: Insn) -> Listing | None:
            name, byte = self._reads.get(index, ("", 0))
            if name in slots:
                return _reading(FP[slots[name].offset + byte], name, insn)
            return _answering(insn, slots) if insn.helper in _ASKING else None

        return prepend(expanded(self._entry, redirected), self._front(slots)), *self._callees

    def _changed(self, move: Move, point: Uprobe) -> set[str]:
        """The registers that it reads at this point, and that the move changes."""
        read = (
            self._read if point.reads is None else self._read_everywhere | self._read & point.reads
        )
        return read & move.changed.keys()

    def _recipe(self, move: Move, changed: set[str]) -> _Recipe:
        others = sorted(changed.difference(self._pointers))
        return tuple((name, holder) for name in others if (holder := move.changed.get(name)))

    def _stack_used(self, move: Move, changed: set[str]) -> int:
        stack = self._arch.stack_pointer
        holder = move.changed[stack] if stack in changed else None
        return holder[1] if holder else 0

    @cached_property
    def _frame(self) -> int:
        return frame_size(self._entry)

    @cached_property
    def _can_tag(self) -> bool:
        """The cookies need room for the tags, and the stack for the slots."""
        cookies = (point.cookie for point, _ in self._draft.points if isinstance(point, Uprobe))
        if self._target.has("bpf_cookie") is False or any(c >> _RECIPE_SHIFT for c in cookies):
            return False
        own = self._frame + 8 * len({*self._read, _COOKIE, _STEP}) + _LATER_SLOT
        frames = own, *(frame_size(callee) + 1 for callee in self._callees)
        stack = sum(-(-size // _FRAME_UNIT) * _FRAME_UNIT for size in frames)
        stack += WALKER_STACK_SIZE if calls_helper([self._entry], PYTHON_STACK) else 0
        return stack <= STACK_SIZE and not calls_helper(self._callees, *_ASKING)

    def _front(self, slots: dict[str, Address]) -> Listing:
        a, places, done = Listing("moved"), self._arch.pt_regs, Label("restored")
        ip, sp = self._pointers

        def field(shift: int, what: str) -> None:
            a.mov(R2, R0, why=f"the cookie tells {what}")
            a.rsh(R2, shift, why=f"shift down to {what}")
            a.and_(R2, 0xFF, why=f"one byte has {what}")

        a.mov(R6, R1, why="calls clobber r1; keep ctx")
        a.call(Helper.get_attach_cookie, why="the top of the cookie tells how this probe has moved")
        a.mov(R1, R0, why="the rest of the cookie is the program's")
        a.lsh(R1, 64 - _RECIPE_SHIFT, why="shift the top of the cookie out")
        a.rsh(R1, 64 - _RECIPE_SHIFT, why="shift the program's cookie back down")
        a.store(U64, slots[_COOKIE], R1, why="keep the program's cookie")
        if _STEP in slots:
            field(_STEP_SHIFT, "how many bytes the probe has moved")
            a.store(U64, slots[_STEP], R2, why="keep how many bytes the probe has moved")
        for name in (name for name in slots if name in places):
            a.load(U64, R1, R6[places[name]], why=f"load %{name}, as the probe saved it")
            if name == ip:
                field(_STEP_SHIFT, "how many bytes the probe has moved")
                a.sub(R1, R2, why="go back to the address that was asked for")
            elif name == sp:
                field(_STACK_SHIFT, "how many words of stack were taken meanwhile")
                a.lsh(R2, 3, why="count that stack in bytes")
                a.add(R1, R2, why="go back to the stack pointer as it was")
            a.store(U64, slots[name], R1, why=f"keep %{name} for the program")
        if len(self._recipes) > 1:
            field(_RECIPE_SHIFT, "which other registers have changed")
        for recipe, number in [*self._recipes.items()][1:]:
            a.jne(R2, number, other := Label("other_changes"), why="have other registers changed?")
            for name, (holder, addend) in recipe:
                a.load(U64, R1, R6[places[holder]], why=f"load %{holder}, which came from %{name}")
                if addend:
                    a.mov(R3, addend, why=f"the difference from %{name} as it was")
                    a.add(R1, R3, why=f"go back to %{name} as it was")
                a.store(U64, slots[name], R1, why=f"keep %{name} as it was, for the program")
            a.goto(done, why="the registers are restored")
            a.place(other)
        a.place(done)
        a.mov(R1, R6, why="hand ctx back")
        return a


def _registers_in(read: Read, arch: Arch) -> list[str]:
    end = read.offset + read.size
    return [name for name, at in arch.pt_regs.items() if read.offset < at + 8 and at < end]


def _reading(slot: Address, register: str, insn: Insn) -> Listing:
    a = Listing(insn.part)
    if insn.is_call:  # of bpf_probe_read
        a.address_of(R3, slot, what=f"%{register} as it was before the probe moved")
        a.include([insn])
    else:
        why = f"load %{register}, as it was before the probe moved"
        a.include([insn._replace(src=slot.base, offset=slot.offset, why=why)])
    return a


def _answering(insn: Insn, slots: dict[str, Address]) -> Listing | None:
    a, unknown = Listing(insn.part), Label("no_address")
    if insn.helper == Helper.get_attach_cookie:
        a.load(U64, R0, slots[_COOKIE], why="the cookie, without how the probe has moved")
    elif _STEP in slots:
        a.include([insn])
        a.jeq(R0, 0, unknown, why="before Linux 6.6, a uprobe has no such address")
        a.load(U64, R1, slots[_STEP], why="how many bytes the probe has moved")
        a.sub(R0, R1, why="go back to the address that was asked for")
        a.place(unknown)
    return a or None
