"""Each signal that a process sends, and to whom.

`target` is a process or a thread as the sender named it; 0 and below stand
for groups. For a pidfd, it is the id of the process that got the signal.
The kernel's own signals, and those of 32-bit programs, are not shown.
"""

from bpfload.script import Hash, emit, formatted, on, pid_of, task

FAILED = False  # show only the calls that fail

UNKNOWN = 1 << 32
_sending = Hash()


@on("syscalls:sys_enter_kill", "syscalls:sys_enter_tkill", "syscalls:sys_enter_tgkill")
@on("syscalls:sys_enter_rt_*sigqueueinfo")
def enter(pid, sig):
    _sending[task] = pid, sig


@on("syscalls:sys_enter_pidfd_send_signal")
def enter_by_pidfd(sig):
    enter(UNKNOWN, sig)


@on("raw_tp:signal_generate receiver=task")
def find_target(sig, receiver):
    if _sending.get(task) == (UNKNOWN, sig):
        enter(pid_of(receiver), sig)


@on("syscalls:sys_exit_*kill", "syscalls:sys_exit_rt_*sigqueueinfo")
@on("syscalls:sys_exit_pidfd_send_signal")
def leave(ret):
    call = _sending.pop(task, None)
    if call is None or (FAILED and ret == 0):
        return
    target, sig = call
    emit(
        pid=task.pid,
        comm=task.comm,
        signal=formatted(sig, "signal"),
        target=None if target == UNKNOWN else target,
        result=formatted(ret, "errno"),
    )
