"""Each program that is started, with its arguments.

An execve that fails is not shown. A script's arguments begin with its
interpreter.
"""

from bpfload.script import emit, formatted, on, task

STRING_SIZE = 1024  # the room for all the arguments; more are marked as cut


@on("raw_tp:sched_process_exec", string_size=STRING_SIZE)
def started(bprm):
    memory = task.mm  # the kernel has just laid the arguments out there
    emit(
        pid=task.pid,
        ppid=task.ppid,
        uid=task.uid,
        path=bprm.filename,
        argv=formatted(memory.arg_start, "strings", memory.arg_end - memory.arg_start),
    )
