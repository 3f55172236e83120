"""How long block devices take, by disk and operation.

The time runs from the issue of a request to its completion. Requests
belong to no process, so all of the machine's are measured.
"""

from bpfload.script import Hash, Histogram, now, on

DISK = None  # measure only this disk, such as nvme0n1

OPERATIONS = {0: "read", 1: "write", 2: "flush", 3: "discard", 9: "zero"}
latency = Histogram(durations=True)
_issued = Hash(size=1 << 16)


@on("raw_tp:block_rq_issue", any_task=True)
def issue(rq):
    disk = rq.q.disk  # a controller's own queue has none
    if disk and (DISK is None or disk.disk_name == DISK):
        _issued[rq] = now()


@on("raw_tp:block_rq_complete", any_task=True)
def complete(rq, nr_bytes):
    if nr_bytes < rq.__data_len:
        return  # this is only a part of it
    if (start := _issued.pop(rq, None)) is not None:
        operation = OPERATIONS.get(rq.cmd_flags & 0xFF, "other")
        latency[rq.q.disk.disk_name, operation].add(now() - start)
