"""Which system calls are made, how often, and with what errors.

A 32-bit program's calls have other numbers, and are only counted by those.
"""

from bpfload.script import Counter, Hash, Stats, formatted, now, on, task

LATENCY = False  # also measure how many nanoseconds each call takes

calls, errors, calls_of_32_bits, latency_ns = Counter(), Counter(), Counter(), Stats()
_entered = Hash(size=1 << 16)


@on("raw_syscalls:sys_enter")
def enter(id):
    if is_32_bit():
        calls_of_32_bits[id] += 1
        return
    calls[formatted(id, "syscall")] += 1
    if LATENCY:
        _entered[task] = formatted(id, "syscall"), now()


@on("raw_syscalls:sys_exit")
def leave(id, ret):
    # A signal handler's return has no id, and its result is the interrupted code's.
    if -4096 < ret < 0 and id >= 0 and not is_32_bit():
        errors[formatted(id, "syscall"), formatted(ret, "errno")] += 1
    if LATENCY and task in _entered:
        call, start = _entered.pop(task)
        latency_ns[call].add(now() - start)


@on("raw_tp:sched_process_exit")
def forget():
    if LATENCY:
        _entered.pop(task, None)  # exit does not return


def is_32_bit():
    if hasattr(task.thread_info, "status"):
        return task.thread_info.status & 2  # x86's TS_COMPAT
    return task.thread_info.flags & 1 << 22  # arm64's TIF_32BIT
