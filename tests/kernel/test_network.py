"""Hooks on packets, each test in a network namespace of its own."""

import os
import signal
import socket
import subprocess
import time

import pytest

import bpfload
from support import require
from tests.kernel.helpers import NEW_NETWORK, bpftool, children, eventually, in_child, resources

pytestmark = pytest.mark.root


def datagram_arrives():
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.settimeout(0.2)
        try:
            udp.sendto(b"x", udp.getsockname())
            return udp.recv(1) == b"x"
        except OSError:
            return False


def with_own_loopback(body):
    def set_up_and_run():
        subprocess.run([require("ip"), "link", "set", "lo", "up"], check=True)
        body()

    in_child(set_up_and_run, NEW_NETWORK)


@pytest.mark.also_guest("6.1")
@pytest.mark.parametrize(
    ("section", "verdict", "drops"),
    [("xdp", 1, True), ("tc", 2, True), ("tc/egress", 2, True), ("socket", 0, False)],
)
def test_network_hooks(counter, section, verdict, drops):
    path = counter(section, verdict)

    def body():
        with bpfload.load(path, attach={"count": "lo"}) as session:
            session.attach()
            assert datagram_arrives() != drops and session.variables["hits"] > 0
            session.detach()
            seen = session.variables["hits"]
            assert datagram_arrives() and session.variables["hits"] == seen

    with_own_loopback(body)


@pytest.mark.guest("6.12")
def test_a_cgroup_hook(counter):
    path = counter("cgroup_skb/egress")
    os.mkdir(group := "/sys/fs/cgroup/hook")

    def body():
        with open(f"{group}/cgroup.procs", "w") as file:
            file.write("0")
        with bpfload.load(path, attach={"count": group}) as session:
            session.attach()
            assert not datagram_arrives() and session.variables["hits"] == 1
        assert datagram_arrives()

    with_own_loopback(body)
    os.rmdir(group)


def tc(*words):
    return subprocess.check_output([require("tc"), *words], text=True)


@pytest.mark.guest("6.1")
def test_without_tc_links_sigkill_leaves_no_filter(counter):
    plan = bpfload.plan(counter("tc", 2), attach={"count": "lo"})

    def filters():
        return tc("filter", "show", "dev", "lo", "ingress")

    def kill_an_owner(*, watcher_too):
        read_end, write_end = os.pipe()
        if not (owner := os.fork()):
            try:
                session = bpfload.load(plan)
                session.attach()
                os.write(write_end, b"%d" % session.programs["count"].id)
                time.sleep(300)
            finally:
                os._exit(1)
        os.close(write_end)
        program = int(os.read(read_end, 20))
        assert not datagram_arrives() and filters()
        for pid in [*(children(owner) if watcher_too else ()), owner]:
            os.kill(pid, signal.SIGKILL)
        os.waitpid(owner, 0)
        eventually(lambda: program not in [found["id"] for found in bpftool("prog")])
        assert datagram_arrives()

    def body():
        before = resources()
        with bpfload.load(plan) as session:
            session.attach()
            in_child(session.close)
            assert not datagram_arrives()
        assert not filters() and resources() == before
        kill_an_owner(watcher_too=False)
        eventually(lambda: not filters())
        kill_an_owner(watcher_too=True)
        with bpfload.load(plan) as first, bpfload.load(plan) as second:
            first.attach()
            second.attach()  # the first has removed the dead stub, and its own must stay
            second.detach()
            assert not datagram_arrives()
        assert not filters()

    with_own_loopback(body)


@pytest.mark.guest("6.1")
def test_an_ingress_qdisc_is_not_given_an_egress_filter(counter):
    path = counter("tc", 2)

    def body():
        tc("qdisc", "add", "dev", "lo", "ingress")
        with (
            bpfload.load(path, attach={"count": "lo:egress"}) as session,
            pytest.raises(bpfload.KernelError, match="ingress qdisc"),
        ):
            session.attach()
        with bpfload.load(path, attach={"count": "lo:ingress"}) as session:
            session.attach()
            assert not datagram_arrives()

    with_own_loopback(body)
