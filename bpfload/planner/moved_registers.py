"""Shows a program whose probes have moved the registers as they were at the places that it named.

Code in front of the program works out each such register that it reads, and leaves that on the
stack, where the program then looks. Sites share the program, so the top of each site's cookie tells
how it has moved: by how many bytes, over how much stack, and over which other changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from bpfload.asm.builder import FP, R0, R1, R2, R3, R6, U32, U64, Address, Listing, expanded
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
_RECIPE_SHIFT, _STACK_SHIFT, _STEP_SHIFT = 40, 46, 56  # in the cookie. The step has a sign
_MOST_RECIPES, _MOST_WORDS = 1 << _STACK_SHIFT - _RECIPE_SHIFT, 1 << _STEP_SHIFT - _STACK_SHIFT
_ZERO_FLAG = 0x40
_COOKIE, _STEP = "cookie", "step"  # the slots that hold no register
_LATER_SLOT = 8  # the reading of a cookie from its definition takes one more
_FRAME_UNIT = 32  # the verifier rounds each function's frame up to this

# Where those registers are for which the step and the words of stack do not tell that.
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
        theirs = (self._reads[i] for i in self._reads if self._entry.insns[i].part != "calls")
        self._shown = {name for name, _ in theirs}
        self._recipes: dict[_Recipe, int] = {(): 0}
        self._restored: set[str] = set()
        self._goes_back = False

    def allows(self, move: Move, point: Uprobe) -> bool:
        if self._is_pinned or point.force or point.semaphore:
            return False
        if point.is_return:  # the kernel is only to find the return address where it was
            return move.keeps_return(self._arch) and not self._asks_address
        if not move.keeps(self._fixed) or (self._unwinds and not move.unwinds_alike(self._arch)):
            return False
        if not (changed := self._changed(move, point)):
            return True
        if not (move.can_restore(changed) and self._can_tag):
            return False
        recipe = self._recipe(move, changed)
        # Reading the stack can fail, which only our own telling of calls apart can bear.
        saved = {name for name, holder in recipe if holder.kind == "saved"}
        if saved and (saved & self._shown or not self._reads_memory):
            return False
        has_room = len(self._recipes) < _MOST_RECIPES or recipe in self._recipes
        return has_room and self._stack_passed(move, changed) in range(0, 8 * _MOST_WORDS, 8)

    def tag(self, move: Move, point: Uprobe) -> int:
        """Note a move that it allows, and give the top of the point's cookie."""
        if point.is_return or not (changed := self._changed(move, point)):
            return 0
        self._restored |= changed
        self._goes_back |= move.step < 0
        recipe = self._recipes.setdefault(self._recipe(move, changed), len(self._recipes))
        step = move.step if changed & {_STEP, self._arch.instruction_pointer} else 0
        words = self._stack_passed(move, changed) // 8
        return step % 256 << _STEP_SHIFT | words << _STACK_SHIFT | recipe << _RECIPE_SHIFT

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
        """The slots that it needs at this point, as the move changes what they hold."""
        own = self._read if point.reads is None else self._read & point.reads
        changed = (own | self._read_everywhere) & move.changed.keys()
        if move.step < 0:
            changed |= {self._arch.stack_pointer} & move.changed.keys()
        return changed | {_STEP} if self._asks_address or move.step < 0 else changed

    def _recipe(self, move: Move, changed: set[str]) -> _Recipe:
        """The stack pointer comes first, as saved registers are found from there."""
        names = sorted(changed, key=lambda name: (name != self._arch.stack_pointer, name))
        found = ((name, holder) for name in names if (holder := move.changed.get(name)))
        return tuple(each for each in found if not self._is_in_cookie(*each))

    def _is_in_cookie(self, name: str, holder: Holder) -> bool:
        return name in self._pointers and holder.register == name

    def _stack_passed(self, move: Move, changed: set[str]) -> int:
        stack = self._arch.stack_pointer
        holder = move.changed[stack] if stack in changed else None
        return holder.addend if holder and holder.register == stack else 0

    @cached_property
    def _reads_memory(self) -> bool:
        """If it does, then its license allows that."""
        return calls_helper([self._entry], Helper.probe_read_user)

    @cached_property
    def _frame(self) -> int:
        return frame_size(self._entry)

    @cached_property
    def _can_tag(self) -> bool:
        """The cookies need room for the tags, and the stack for the slots."""
        cookies = (point.cookie for point, _ in self._draft.points if isinstance(point, Uprobe))
        if self._target.has("bpf_cookie") is False or any(c >> _RECIPE_SHIFT for c in cookies):
            return False
        own = (
            self._frame
            + 8 * len({*self._read, self._arch.stack_pointer, _COOKIE, _STEP})
            + _LATER_SLOT
        )
        frames = own, *(frame_size(callee) + 1 for callee in self._callees)
        stack = sum(-(-size // _FRAME_UNIT) * _FRAME_UNIT for size in frames)
        stack += WALKER_STACK_SIZE if calls_helper([self._entry], PYTHON_STACK) else 0
        return stack <= STACK_SIZE and not calls_helper(self._callees, *_ASKING)

    def _front(self, slots: dict[str, Address]) -> Listing:
        a, places, done = Listing("moved"), self._arch.pt_regs, Label("restored")
        ip, sp = self._pointers
        a.mov(R6, R1, why="calls clobber r1; keep ctx")
        a.call(Helper.get_attach_cookie, why="the top of the cookie tells how this probe has moved")
        if self._goes_back:
            a.jsge(R0, 0, is_hit := Label("is_hit"), why="has the probe moved back from a return?")
            a.load(U64, R1, R6[places["flags"]], why="the flags decide the stack protector's jump")
            a.jset(R1, _ZERO_FLAG, is_hit, why="does the function go on to that return?")
            a.mov(R0, 0, why="no hit, as the stack is smashed")
            a.exit(why="the function will not return")
            a.place(is_hit)
        _take_bits(a, 0, _RECIPE_SHIFT, "the program's own cookie")
        a.store(U64, slots[_COOKIE], R2, why="keep the program's own cookie")
        for name in (name for name in slots if name != _COOKIE):
            if name in (ip, _STEP):
                a.mov(R2, R0, why="the cookie tells by how many bytes the probe has moved")
                a.arsh(R2, _STEP_SHIFT, why="shift down to that number of bytes")
            if name != _STEP:
                a.load(U64, R1, R6[places[name]], why=f"load %{name}, as the probe saved it")
            if name == ip:
                a.sub(R1, R2, why="the address that was asked for")
            elif name == sp:
                _take_bits(a, _STACK_SHIFT, _STEP_SHIFT, "the words of stack that the probe passed")
                a.lsh(R2, 3, why="count that stack in bytes")
                a.add(R1, R2, why="the stack pointer at the place that was asked for")
            a.store(U64, slots[name], R2 if name == _STEP else R1, why=f"keep {name} for later")
        if len(self._recipes) > 1:
            _take_bits(a, _RECIPE_SHIFT, _STACK_SHIFT, "the number of the other changes")
        for recipe, number in [*self._recipes.items()][1:]:
            a.jne(R2, number, other := Label("other_changes"), why="have other registers changed?")
            for name, holder in recipe:
                self._restore(a, name, holder, slots)
            a.goto(done, why="the registers are restored")
            a.place(other)
        a.place(done)
        a.mov(R1, R6, why="hand ctx back")
        return a

    def _restore(self, a: Listing, name: str, holder: Holder, slots: dict[str, Address]) -> None:
        source, addend, kind = holder
        place = slots[source] if kind == "saved" else R6[self._arch.pt_regs[source]]
        a.load(U64, R3, place, why=f"load %{source}, which leads to %{name}")
        if addend:
            a.mov(R2, addend, why=f"the distance that leads to %{name}")
            a.add(R3, R2, why=f"go that distance towards %{name}")
        if kind == "low half":
            a.extend(U32, R3, why=f"%{name} has only the low half")
        if kind == "saved":
            a.address_of(R1, slots[name], what=f"the slot of %{name}")
            a.mov(R2, 8, why="a register has 8 bytes")
            a.call(Helper.probe_read_user, why=f"read %{name}, which the epilogue is yet to pop")
        else:
            a.store(U64, slots[name], R3, why=f"keep %{name} as it is where it was asked for")


def _take_bits(a: Listing, start: int, end: int, what: str) -> None:
    """From the cookie in r0 to r2."""
    a.mov(R2, R0, why=f"the cookie has {what}")
    a.lsh(R2, 64 - end, why=f"shift out the bits above {what}")
    a.rsh(R2, 64 - end + start, why=f"shift down to {what}")


def _registers_in(read: Read, arch: Arch) -> list[str]:
    end = read.offset + read.size
    return [name for name, at in arch.pt_regs.items() if read.offset < at + 8 and at < end]


def _reading(slot: Address, register: str, insn: Insn) -> Listing:
    a = Listing(insn.part)
    if insn.is_call:  # of bpf_probe_read
        a.address_of(R3, slot, what=f"%{register} as it is where it was asked for")
        a.include([insn])
    else:
        why = f"load %{register}, as it is where it was asked for"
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
