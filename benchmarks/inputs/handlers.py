"""Typical handlers. handlers.bpf.c has the same ones in C."""

from bpfload.script import Counter, Hash, Histogram, emit, now, on, task

ENTER, LEAVE = "syscalls:sys_enter_faccessat", "syscalls:sys_exit_faccessat"
by_number, by_text, started, latency = Counter(), Counter(), Hash(), Histogram()
total = 0


@on(ENTER)
def nothing():
    pass


@on(ENTER)
def count_number(dfd):
    by_number[dfd] += 1


@on(ENTER)
def count_text(filename):
    by_text[filename] += 1


@on(ENTER)
def start():
    started[task.tid] = now()


@on(LEAVE)
def finish():
    began = started.pop(task.tid, None)
    if began is not None:
        latency.add(now() - began)


@on(ENTER)
def event(filename, mode):
    if filename.startswith("/usr/"):
        emit(pid=task.pid, mode=mode, path=filename)


@on(ENTER)
def checksum(dfd, mode):
    global total
    digest = 2166136261
    for place in range(4):
        digest = (digest ^ (mode >> 8 * place & 255)) * 16777619 & 0xFFFFFFFF
    total += digest % 1000 + dfd * 3


@on(ENTER)
def weigh(mode):
    global total
    weight = 0
    for bit in range(16):
        if mode >> bit & 1:
            weight += bit
    total += weight
