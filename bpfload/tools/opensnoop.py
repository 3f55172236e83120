"""Each file that is opened, or that could not be.

The path is as the program gave it. Opens by io_uring and by 32-bit programs
are not seen.
"""

import errno
import os

from bpfload.script import Hash, cast, emit, formatted, on, string, task

FAILED = False  # show only the opens that fail
STRING_SIZE = 256  # the room for a path; a longer one is marked as cut

_opening = Hash()


@on("syscalls:sys_enter_openat")
@on("syscalls:sys_enter_open", optional=True)
def enter(filename, flags):
    _opening[task] = cast("void *", filename), flags


@on("syscalls:sys_enter_openat2", optional=True)
def enter_openat2(filename, how):
    enter(filename, how.flags)


@on("syscalls:sys_enter_creat", optional=True)
def enter_creat(pathname):
    enter(pathname, os.O_CREAT | os.O_WRONLY | os.O_TRUNC)


@on("syscalls:sys_exit_openat", string_size=STRING_SIZE)
@on(
    "syscalls:sys_exit_open",
    "syscalls:sys_exit_openat2",
    "syscalls:sys_exit_creat",
    string_size=STRING_SIZE,
    optional=True,
)
def leave(ret):
    call = _opening.pop(task, None)
    if call is None or (FAILED and ret >= 0):
        return
    # The path is read only now, as the kernel has brought its page in.
    path, flags = call
    emit(
        pid=task.pid,
        comm=task.comm,
        result=formatted(ret, "errno"),
        flags=formatted(flags, "open_flags"),
        path=None if ret == -errno.EFAULT else string(path),
    )
