"""Unit tests of opens.bpf.c and kernel_opens.bpf.c. They need no root: pytest test_opens.py"""

import errno
import os
from pathlib import Path

from bpfload.testing import Sandbox

HERE = Path(__file__).parent
AT_FDCWD = -100


def test_reports_the_path_with_the_result():
    box = Sandbox(HERE / "opens.bpf.c")
    box.world.pid = 42
    box.call("enter", AT_FDCWD, "/etc/passwd")
    box.call("leave", 3)
    [event] = box.events("events", "struct open_event")
    assert (event.pid, event.path, event.result) == (42, "/etc/passwd", 3)
    assert not box.maps["opening"]


def test_keeps_threads_apart_and_can_leave_out_successes():
    box = Sandbox(HERE / "opens.bpf.c", constants={"failed_only": True})
    for thread, path in [(1, "/there"), (2, "/not/there")]:
        box.world.tid = thread
        box.call("enter", AT_FDCWD, path)
    for thread, result in [(2, -errno.ENOENT), (1, 3)]:
        box.world.tid = thread
        box.call("leave", result)
    assert [event.path for event in box.events("events", "struct open_event")] == ["/not/there"]


def test_a_probe_counts_only_writers_whose_arguments_were_read():
    box = Sandbox(HERE / "kernel_opens.bpf.c")
    box.call("on_open", path="/tmp/log", flags=os.O_WRONLY)
    box.call("on_open", path="/tmp/log", flags=os.O_RDONLY)
    box.call("on_open", path="", flags=os.O_RDWR, err=1)
    assert box.maps["written"] == {"/tmp/log": 1}
    assert box.variables["unreadable"] == 1
