"""Each process that the kernel kills for lack of memory.

`by` is the task whose need for memory set it off, and only traced tasks
count as that. Some kernels before 6.9 do not tell the victim's memory.
"""

import time

from bpfload.script import Hash, at_event, emit, on, pid_of, task

SIGKILL, FROM_KERNEL = 9, 1
_killed = Hash()  # by CPU, as the two handlers run in turn under one lock


@on("raw_tp:signal_generate victim=task")
def kill(sig, info, victim):
    if sig == SIGKILL and info == FROM_KERNEL:
        _killed[task.cpu] = victim.pid, pid_of(victim), victim.comm


@on("oom:mark_victim marked=pid")
def mark(marked, anon_rss=None, file_rss=None, shmem_rss=None, oom_score_adj=None):
    thread, pid, comm = _killed.pop(task.cpu, (0, 0, ""))
    if thread != marked:
        return  # it was dying already, and is only given the reserves to do so
    emit(
        pid=pid,
        comm=comm,
        rss_kb=None if anon_rss is None else anon_rss + file_rss + shmem_rss,
        score_adj=oom_score_adj,
        by_pid=task.pid,
        by_comm=task.comm,
    )


@at_event
def add_time(event):
    emit(time=time.strftime("%H:%M:%S"), **event)
