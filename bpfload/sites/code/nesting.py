"""Proves of a function that calls others that the kernel's return probe is harmless there too.

That probe needs each call to end by its return, on the stack where it began, with nobody looking at
its return address, and with fewer than 64 others pending. So all that it can call must be known.
"""

from __future__ import annotations

import re

from bpfload.formats.machine.code import Instruction
from bpfload.sites.code import harmless, stubs
from bpfload.sites.code.bodies import Body
from bpfload.sites.code.library import Library, NativeFunction
from bpfload.sites.code.text import ProgramText

# The rest of the kernel's 64 are for functions that run at exit, and for other tracers.
MAX_DEPTH = 24
# Functions of the C library that run none of the program's code, and leave the stack as it is.
_COMPUTING = (
    r"(w?mem|str|stp|wcs)[a-z]+|bcmp|bzero|[mc]alloc|realloc|free|aligned_alloc|posix_memalign"
    r"|ato(i|f|l|ll)|v?sn?printf|(isoc\d\d_)?(v?sscanf|strto\w+)|to(low|upp)er"
    r"|(a?(sin|cos|tan)h?|atan2|exp2?|log(2|10)?|pow|sqrt|cbrt|hypot|fmod|floor|ceil|l*round)[fl]?"
    r"|s?rand(om|_r)?|clock_gettime|gettimeofday|time|get(p|pp|t|e?u|e?g)id|pthread_self"
    r"|errno_location|ctype_\w+_loc|pthread_(mutex|rwlock|spin)_unlock"
)
_WAITING = (
    r"[un]?(ano)?sleep|clock_nanosleep|sched_yield|p?(read|write)v?(64)?|open(at)?(64)?|close"
    r"|lseek(64)?|[fl]?stat(64)?|fsync|fdatasync|(recv|send)(from|to|msg)?|accept4?|connect"
    r"|p?poll|p?select|epoll_p?wait|v?[fd]?printf|f?puts|f?putc|putchar|f?getc|getchar|fgets|perror"
    r"|f(read|write|flush|open|open64|close)|getline|sem_(wait|post)"
    r"|pthread_(mutex_(try)?lock|rwlock_(rd|wr)lock|spin_lock|cond_(\w*wait|signal|broadcast))"
)
_ENDING = r"abort|exit|_exit|assert_fail|stack_chk_fail"
# With these, the functions above may call the program back.
_HOOKS = "fopencookie", "register_printf_function", "register_printf_specifier"
_ALLOCATORS = "malloc", "free"


class Nesting:
    """With `may_wait`, a call may also sleep or wait for input."""

    def __init__(self, library: Library, text: ProgramText, *, may_wait: bool) -> None:
        self._library, self._text = library, text
        names = f"{_COMPUTING}|{_ENDING}" + (f"|{_WAITING}" if may_wait else "")
        self._known = re.compile(f"(__)?({names})(_chk|_unlocked)?")
        self._depths: dict[int, int | None] = {}
        allocators = (symbol for name in _ALLOCATORS for symbol in text.image.symbols.named(name))
        # On arm64 the kernel emulates a return, so probes on the exits cost no more.
        self._is_tame = (
            text.arch.name == "x86_64"
            and harmless.keeps_to_its_stack(text)
            and not (text.names_any(*_HOOKS) or any(symbol.section for symbol in allocators))
        )

    def is_harmless(self, start: int) -> bool:
        """A tail call would hand the replaced address to a function that others may probe."""
        if not self._is_tame:
            return False
        body = self._body(start)
        if body.jumps or body.loops or body.borrowed or not body.returns:
            return False
        return self._depth(start, MAX_DEPTH) is not None

    def _body(self, start: int) -> Body:
        return self._library.body(NativeFunction(self._text, start))

    def _depth(self, start: int, room: int) -> int | None:
        """How many calls can be nested from there, if that is known and at most `room`."""
        if start not in self._depths and room:
            self._depths[start] = None  # which a recursive call finds
            self._depths[start] = self._measured(start, room)
        depth = self._depths.get(start)
        return depth if depth is not None and depth <= room else None

    def _measured(self, start: int, room: int) -> int | None:
        body = self._body(start)
        calls = [each for each in body.instructions.values() if each.effect == "call"]
        callees = {call.address: self._callee(call) for call in calls}
        callees |= {jump.address: jump.target or self._import(jump.slot) for jump in body.jumps}
        imports = {at: name for at, name in callees.items() if isinstance(name, str)}
        if not all(map(self._known.fullmatch, imports.values())):
            return None
        deepest = 0
        last_calls = {at for at, name in imports.items() if re.fullmatch(f"(__)?({_ENDING})", name)}
        for at, callee in callees.items():
            if isinstance(callee, str):
                continue
            if not (depth := self._text.is_function(callee) and self._depth(callee, room - 1)):
                return None
            deepest = max(deepest, depth)
            if not (self._body(callee).returns or self._body(callee).jumps):
                last_calls.add(at)
        return deepest + 1 if harmless.keeps_off_return_address(body, last_calls) else None

    def _callee(self, call: Instruction) -> int | str:
        """The address of a function in this file, or the name of one in another, or else ""."""
        slot = stubs.slot_called(self._text, call)
        return (call.target or "") if slot is None else self._import(slot)

    def _import(self, slot: int) -> str:
        name = stubs.name_in_slot(self._text, slot) if slot else ""
        return name if name and self._text.imports_any(name) else ""
