"""Loading from a user namespace, through a bpffs that its owner has delegated."""

import os
import socket
import subprocess

import pytest

import bpfload
from bpfload.kernel.linux.syscall import invoke
from tests.kernel.helpers import NEW_MOUNTS, NEW_NETWORK, in_child, resources
from tests.kernel.test_network import datagram_arrives

pytestmark = [pytest.mark.root, pytest.mark.guest("6.12")]
NEW_USERS = 0x10000000
SET_STRING, CREATE, EMPTY_PATH, HERE = 1, 6, 4, -100
ALL = dict.fromkeys(("cmds", "maps", "progs", "attachs"), "any")


def in_container(body, *mounts):
    """Run `body` as the root of a user namespace. Each mount is a folder and what it delegates."""
    inside, outside = socket.socketpair()

    def container():
        for name, line in (("setgroups", "deny"), ("uid_map", "0 0 1"), ("gid_map", "0 0 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(line)
        for folder, _ in mounts:
            context = invoke("fsopen", b"bpf", 0)
            socket.send_fds(inside, [b"."], [context])
            inside.recv(1)
            invoke("move_mount", invoke("fsmount", context, 0, 0), b"", HERE, folder, EMPTY_PATH)
        body()

    def manager():
        """Only the machine's own root may set the options."""
        if not (pid := os.fork()):
            try:
                for _, delegated in mounts:
                    [context] = socket.recv_fds(outside, 1, 1)[1]
                    for kind, value in delegated.items():
                        option = f"delegate_{kind}".encode(), value.encode()
                        invoke("fsconfig", context, SET_STRING, *option, 0)
                    invoke("fsconfig", context, CREATE, None, None, 0)
                    outside.send(b".")
            finally:
                os._exit(0)
        return pid

    with inside, outside:
        pid = manager()
        try:
            in_child(container, NEW_USERS | NEW_MOUNTS | NEW_NETWORK)
        finally:
            os.kill(pid, 9)
            os.waitpid(pid, 0)


def test_a_container_loads_what_is_delegated(counter, workload, tmp_path):
    drop, exits = bpfload.read(counter("xdp", 1)), counter("fentry/exit_signals")
    calls, sampler = counter(f"uprobe/{workload}:work"), counter("perf_event")

    def body():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        before = resources()
        with bpfload.load(drop, attach={"count": "lo"}) as session:
            session.attach()
            assert not datagram_arrives() and session.variables["hits"] == 1
        assert resources() == before
        for path, expected in ((exits, 1), (calls, 3)):
            with bpfload.load(path) as session:
                session.spawn([workload, "call", "3"]).wait()
                assert session.variables["hits"] == expected
        assert "by the token of /sys/fs/bpf" in next(bpfload.checks()).detail
        with (
            bpfload.load(sampler, attach={"count": "cpu-clock"}, system_wide=True) as session,
            pytest.raises(bpfload.KernelError, match="covers loading, and not perf events"),
        ):
            session.attach()
        for folder, reason in (
            (str(tmp_path), "does not allow it.*\n.*more in delegate_progs"),
            ("/tmp", "/tmp gives no BPF token"),
            ("", "is empty"),
        ):
            os.environ["LIBBPF_BPF_TOKEN_PATH"] = folder
            with pytest.raises(bpfload.KernelError, match=reason):
                bpfload.load(drop)

    in_container(body, (b"/sys/fs/bpf", ALL), (bytes(tmp_path), ALL | {"progs": "sched_cls"}))
