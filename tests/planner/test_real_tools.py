"""libbpf-tools' objects, run from a few lines of Python on workloads that we know."""

import os
import socket

import pytest

import bpfload

pytestmark = pytest.mark.root
# No global or map of these two objects uses the event's struct, so it is not in their BTF.
OPEN_EVENT = """struct { u64 ts; pid_t pid; uid_t uid; int ret; int flags; u64 callers[2];
                         char comm[16]; char fname[255]; }"""
CONNECT_EVENT = """struct { u32 saddr[4]; u32 daddr[4]; char task[16]; u64 ts_us; u32 af; u32 pid;
                            u32 uid; u16 sport; u16 dport; }"""


@pytest.mark.also_guest
def test_opensnoop(libbpf_tools, tmp_path):
    (tmp_path / "present").touch()
    with bpfload.load(libbpf_tools["opensnoop"]) as session:
        events = session.events("events", type=OPEN_EVENT)
        cat = session.spawn(["cat", tmp_path / "present", tmp_path / "absent"])
        seen = [
            (e.pid, e.comm, e.fname, e.ret) for e in events if e.fname.startswith(str(tmp_path))
        ]
    assert seen == [
        (cat.pid, "cat", f"{tmp_path}/present", 3),
        (cat.pid, "cat", f"{tmp_path}/absent", -2),
    ]


@pytest.mark.also_guest
def test_execsnoop(libbpf_tools):
    with bpfload.load(libbpf_tools["execsnoop"]) as session:
        events = session.events("events", type="struct event")
        shell = session.spawn(["/bin/sh", "-c", "/bin/true one two; /bin/false; exit 0"])
        seen = list(events)
    assert [(e.comm, e.args, e.args_count) for e in seen] == [
        ("sh", "/bin/sh", 3),
        ("true", "/bin/true", 3),
        ("false", "/bin/false", 1),
    ]
    assert [e.ppid for e in seen] == [os.getpid(), shell.pid, shell.pid]
    assert b"/bin/true\0one\0two\0" in bytes(seen[1])


@pytest.mark.guest
def test_runqlat(libbpf_tools, compile_native):
    source = "#include <unistd.h>\nint main() { for (int i = 0; i < 40; i++) usleep(3000); }"
    programs = ["sched_wakeup", "sched_wakeup_new", "sched_switch"]
    options = {"constants": {"targ_per_process": True}, "only": programs, "system_wide": True}
    with bpfload.load(libbpf_tools["runqlat"], **options) as session:
        napper = session.spawn([compile_native(source, name="napper")])
        napper.wait()
        histogram = session.maps["hists"][napper.pid]
    assert 40 <= sum(histogram.slots) <= 400


@pytest.mark.guest
@pytest.mark.slow_on("6.12")
def test_tcpconnect_with_kprobes(libbpf_tools):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with bpfload.load(libbpf_tools["tcpconnect"]) as session:
            events = session.events("events", type=CONNECT_EVENT)
            client = session.spawn(["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}"])
            seen = [(e.pid, e.task, socket.ntohs(e.dport), e.daddr[0]) for e in events]
    assert seen == [(client.pid, "bash", port, 0x0100007F)]
