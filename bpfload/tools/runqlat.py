"""How long threads that could run must wait for a CPU.

A wait is counted when the thread leaves the CPU that it waited for.
"""

from bpfload.script import Hash, Histogram, is_traced, now, on, task

BY_COMM = False  # draw a histogram for each name of a thread

RUNNABLE = 0
latency = Histogram(durations=True)
_ready_since = Hash(size=1 << 16)  # by thread
_waited = Hash()  # by CPU, for the thread that runs there


@on("raw_tp:sched_switch", any_task=True)
def switch(preempt, prev, next):
    time = now()
    # Only the running task can be told to be traced, and that is still `prev`.
    waited = _waited.pop(task.cpu, None)
    if waited is not None and is_traced():
        if BY_COMM:
            latency[task.comm].add(waited)
        else:
            latency.add(waited)
    if prev.pid and (preempt or prev.__state == RUNNABLE):  # 0 is a CPU's idle task
        _ready_since[prev] = time
    else:
        _ready_since.pop(prev, None)
    if (since := _ready_since.pop(next, None)) is not None:
        _waited[task.cpu] = time - since


# This is attached last, so that no wait begins whose end could be missed.
@on("raw_tp:sched_wakeup", "raw_tp:sched_wakeup_new", any_task=True)
def wake(p):
    _ready_since.setdefault(p, now())  # a preempted thread has been waiting already
