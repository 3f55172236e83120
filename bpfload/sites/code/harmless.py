"""Says where the kernel's return probe, which replaces a return address, can do no harm."""

from __future__ import annotations

import re
from collections.abc import Container

from bpfload.formats.elf import dynamic
from bpfload.sites.code.bodies import Body
from bpfload.sites.code.text import ProgramText
from bpfload.target import Target

# A signal can arrive in any function. Its handler may unwind, jump away, or run on a stack of its
# own, where the kernel takes the interrupted call for finished. These may bring in a handler.
_HANDLERS = (
    "signal", "sigaction", "__sigaction", "__sysv_signal", "sysv_signal", "bsd_signal", "sigset",
    "syscall", "pthread_setcanceltype", "dlopen", "dlmopen",
)  # fmt: skip
_HAS_NO_HANDLERS = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(abi)?)|ld-linux.*)\.so")
_UNWINDERS = (
    "backtrace", "__cxa_throw", "_Unwind_Backtrace", "_Unwind_RaiseException", "_Unwind_Resume",
    "pthread_exit", "setcontext", "swapcontext", "unw_backtrace",
)  # fmt: skip
_ABANDONERS = ("__cxa_throw", "_Unwind_Resume", "pthread_exit", "thrd_exit", "pthread_cancel")
# These kernels make the probed program issue a system call, for which a seccomp filter may kill it.
_SECCOMP_SEES_RETURNS = ((0x060B00, 0x060C0E), (0x060D00, 0x060D03))

_ARM64_LINK = re.compile(r"\b([xw](29|30)|fp|lr)\b")
_X86_STACK = re.compile(r"\b(r[sb]p|esp)\b")
_X86_SLOT = re.compile(r"(?:(\w+) ptr )?\[(r[sb]p)(?: \+ [a-z][\w*]+)?(?: ([-+]) (\w+))?\]")
_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16, "ymmword": 32}

# How far below the return address rsp is, and rbp if that points into the frame.
_Depths = tuple[int, int | None]


def has_no_signal_handlers(text: ProgramText) -> bool:
    """Whether it is a program in which nothing can interrupt a function. A library cannot tell."""
    elf = text.image.elf
    is_program = any(s.type == "PT_INTERP" for s in elf.segments)
    if not is_program or dynamic.strings(elf, dynamic.DT_SONAME) or text.names_any(*_HANDLERS):
        return False
    return all(map(_HAS_NO_HANDLERS.match, dynamic.strings(elf, dynamic.DT_NEEDED)))


def never_abandons_calls(text: ProgramText) -> bool:
    """Whether no exception, long jump or thread's end can leave a call in this program."""
    return has_no_signal_handlers(text) and not (text.may_unwind or text.names_any(*_ABANDONERS))


def keeps_to_its_stack(text: ProgramText) -> bool:
    """Whether nothing in this program abandons a call, walks its stack or moves to another."""
    return never_abandons_calls(text) and not text.names_any(*_UNWINDERS, "vfork")


def survives_return_probe(text: ProgramText, target: Target) -> bool:
    """Go's runtime and some kernels rule the kernel's probe out, wherever it is."""
    is_filtered = any(low <= target.version() < fixed for low, fixed in _SECCOMP_SEES_RETURNS)
    return not (text.is_go or (is_filtered and text.arch.name == "x86_64"))


def may_switch_stacks_in_handler(text: ProgramText) -> bool:
    """By what the file uses, not by what a library such as libc offers."""
    has = text.imports_any if text.is_dynamic else text.names_any
    return has("sigaltstack", "pthread_setcanceltype") or (has(*_HANDLERS) and has(*_UNWINDERS))


def is_plain_leaf(body: Body) -> bool:
    """Whether it runs no other code, and uses its return address only to return."""
    if body.calls or body.jumps or body.loops or not body.returns:
        return False
    return keeps_off_return_address(body)


def keeps_off_return_address(body: Body, last_calls: Container[int] = ()) -> bool:
    """Its own and its callers'. `last_calls` are the addresses of calls that never return."""
    if body.has_unread_table or not body.is_whole:
        return False
    if body.text.arch.name == "x86_64":
        return _keeps_off_return_slot(body, last_calls)
    words = [body.text.words(instruction) for instruction in body.instructions.values()]
    return not any(
        _ARM64_LINK.search(operands) or name.startswith(("pac", "aut", "xpac", "reta", "hint"))
        for name, operands in words
    )


def _keeps_off_return_slot(body: Body, last_calls: Container[int]) -> bool:
    known: dict[int, _Depths] = {}
    tail_calls = {jump.address for jump in body.jumps}
    pending: list[tuple[int, _Depths]] = [(body.start, (0, None))]
    while pending:
        address, depths = pending.pop()
        if address in known or address not in body.instructions:
            if known.get(address) != depths:
                return False
            continue
        known[address] = depths
        instruction = body.instructions[address]
        after = _after(*body.text.words(instruction), *depths)
        if address in body.returns:
            if depths[0]:
                return False
        elif after is None:
            return False
        elif address in tail_calls:
            if depths[0] or address in body.cases:
                return False
            if instruction.effect == "branch":
                pending.append((instruction.end, after))
        elif instruction.effect == "call":
            pending += [] if address in last_calls else [(instruction.end, after)]
        elif instruction.effect == "jump":
            targets = [instruction.target] if instruction.target else body.cases.get(address, ())
            pending += [(target, after) for target in targets or [instruction.end]]
        elif instruction.effect != "stop":
            pending += [(at, after) for at in (instruction.end, instruction.target) if at]
    return True


def _after(name: str, operands: str, stack: int, frame: int | None) -> _Depths | None:
    """The depths after an instruction. None if it may see the return address."""
    if (name, operands) == ("mov", "rbp, rsp"):
        return stack, stack
    if name == "mov" and (copy := re.fullmatch(r"(r(?![sb]p)\w+), (r[sb]p)", operands)):
        name, operands = "lea", f"{copy[1]}, [{copy[2]}]"
    if name in ("add", "sub") and (step := re.fullmatch(r"rsp, (-?[0-9]\w*)", operands)):
        stack += int(step[1], 0) * (1 if name == "sub" else -1)
        return (stack, frame) if stack >= 0 else None
    if name == "leave":
        return (frame - 8, None) if frame else None
    if name == "pop" and stack >= 8 and operands.isalnum() and operands != "rsp":
        return stack - 8, None if operands == "rbp" else frame
    slot = _X86_SLOT.search(operands)
    if slot and (depth := stack if slot[2] == "rsp" else frame) is not None:
        offset = int(slot[3] + slot[4], 0) - depth if slot[3] else -depth
        # Above it lie arguments, but from an address up there it is only a step back.
        size = 1 if name == "lea" else _SIZES.get(slot[1], 64)
        if offset + size > 0 and (offset < 8 or name == "lea"):
            return None
        if frame == 8 and offset + size > -8 and offset < 0:  # the link to the callers' frames
            return None
    rest = operands.replace(slot[0], "") if slot else operands
    if any(found != "rbp" or frame is not None for found in _X86_STACK.findall(rest)):
        return None
    if (name.startswith(("pop", "pushf", "enter")) and name != "popcnt") or "[unknown]" in operands:
        return None
    return stack + 8 * (name == "push"), frame
