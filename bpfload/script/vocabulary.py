"""The functions and values that a handler can use. The compiler knows each by its identity."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, overload

from bpfload.errors import UsageError

if TYPE_CHECKING:
    from bpfload.script.maps import Programs
    from bpfload.stacks.symbolizer import Frame

# Where `emit` sends its fields, while a plain function runs.
EVENT_SINK: ContextVar[Callable[[Mapping[str, object]], None] | None] = ContextVar(
    "event sink", default=None
)


class StopTracing(BaseException):
    """`stop()` in a plain function."""


class CurrentTask:
    """The thread in which a handler runs. Any other name is a member of its `task_struct`.

    By itself it is the address of that, and so a key that no two living threads share.
    """

    pid: int  # of the process, as bpfload's pid namespace has it; 0 for a task outside
    tid: int
    ppid: int
    uid: int
    cpu: int
    comm: str
    container: str  # these four serve as keys, in events, and in comparisons with constants
    pod: str
    namespace: str
    unit: str
    goid: int  # of the goroutine, in a function of Go

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _only_in_handlers(f"task.{name}")


task = CurrentTask()


class Stack(Sequence["Frame"]):
    """The frames of a stack, innermost first. `str` gives a line for each."""

    def __init__(self, number: int, frames: Sequence[Frame]) -> None:
        self.number, self._frames = number, frames

    @overload
    def __getitem__(self, index: int) -> Frame: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Frame]: ...
    def __getitem__(self, index: int | slice) -> Frame | Sequence[Frame]:
        return self._frames[index]

    def __len__(self) -> int:
        return len(self._frames)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stack) and self.number == other.number

    def __hash__(self) -> int:
        return self.number

    def __str__(self) -> str:
        return "\n".join(f"    {frame.line()}" for frame in self._frames)

    def __repr__(self) -> str:
        return f"<stack of {len(self._frames)} frames>"


def now() -> int:
    """Give the time in nanoseconds, by CLOCK_MONOTONIC. Plain functions may use it too."""
    return time.monotonic_ns()


def stop() -> NoReturn:
    """End this function, and tracing. Plain functions may use it too."""
    raise StopTracing


def emit(**fields: object) -> None:
    """Send an event with these fields to the buffer "events". Plain functions may use it too."""
    if (send := EVENT_SINK.get()) is None:
        _only_in_handlers("emit")
    send(fields)


def is_traced() -> bool:
    """Say whether the running task is one of those traced. Only `any_task=True` sees others."""
    _only_in_handlers("is_traced")


def is_system_wide() -> bool:
    """Say whether every task is traced, as with -a."""
    _only_in_handlers("is_system_wide")


def pid_of(task_struct: object) -> int:
    """Give what `task.pid` is for another task, from a pointer to it."""
    _only_in_handlers("pid_of")


def cast(type: str, value: object, *, user: bool = False) -> Any:
    """Convert a value as C would, as in `cast("struct sock *", p)`.

    With `user`, a pointer leads to the program's memory, even in a handler of the kernel.
    """
    _only_in_handlers("cast")


def address(value: object) -> Any:
    """Give a pointer to a variable, a member or an element, as C's & does."""
    _only_in_handlers("address")


def sizeof(value: object) -> int:
    """Give the size of a value of the probed code, or of a type such as "struct stat"."""
    _only_in_handlers("sizeof")


def string(pointer: object, length: int | None = None) -> str:
    """Read the text at any pointer: up to its NUL, or at most `length` bytes."""
    _only_in_handlers("string")


def formatted(value: object, format: str, length: int | None = None) -> Any:
    """Apply one of `probe`'s formats, such as "ip", "port", "errno", "symbol" or "bytes"."""
    _only_in_handlers("formatted")


def user_stack() -> Stack:
    """Give the program's stack, as its frame pointers show it."""
    _only_in_handlers("user_stack")


def kernel_stack() -> Stack:
    """Give the kernel's stack."""
    _only_in_handlers("kernel_stack")


def tail_call(programs: Programs, index: int) -> NoReturn:
    """End this handler, and go on in the one that has this index."""
    _only_in_handlers("tail_call")


def augment(*values: object) -> None:
    """Give `bpfload trace` what to show for each pointer argument of the system call, in turn."""
    _only_in_handlers("augment")


def _only_in_handlers(name: str) -> NoReturn:
    raise UsageError(
        f"{name} has a meaning only in the kernel",
        "this code is running as plain Python",
        "a function under @on; to call one from a test, use bpfload.testing.Sandbox",
    )
