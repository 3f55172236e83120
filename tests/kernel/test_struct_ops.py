"""A struct_ops changes the kernel, so all of these run in guests."""

import os
import signal
import socket
import struct
import threading
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import CHECKOUT, GUEST
from tests.kernel.helpers import eventually

pytestmark = pytest.mark.guest

AVAILABLE = Path("/proc/sys/net/ipv4/tcp_available_congestion_control")
WINDOW_IN_TCP_INFO = "80xI"


@pytest.fixture(scope="module")
def plan(compile_bpf):
    path = compile_bpf(CHECKOUT / "examples/fixed_window.bpf.c")
    target = live_target()
    return lambda **constants: bpfload.plan(path, target, constants=constants)


def registered():
    return AVAILABLE.read_text().split()


def transfer(algorithm, data):
    """What arrives over loopback, and the sender's window at the end."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as sender:
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm.encode())
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
        sender.connect(server.getsockname())
        writer = threading.Thread(target=sender.sendall, args=[data])
        writer.start()
        with server.accept()[0] as receiver, receiver.makefile("rb") as stream:
            arrived = stream.read(len(data))
            writer.join()
            info = sender.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104)
    return arrived, struct.unpack_from(WINDOW_IN_TCP_INFO, info)[0]


def test_a_congestion_control_carries_a_connection_and_is_then_gone(plan):
    planned, data = plan(**{"fixed.name": "seven", "window": 7}), os.urandom(200_000)
    with bpfload.load(planned) as session:
        assert "seven" not in registered()
        session.attach()
        assert transfer("seven", data) == (data, 7)
        assert session.variables["acknowledged"] > 100
        assert session.variables["fixed.name"] == session.maps["fixed"][0].data.name == "seven"
        assert {str(site.point) for site in session.sites if site.link_fd} == {
            f"struct_ops/fixed.{member}" for member in ("cong_avoid", "ssthresh", "undo_cwnd")
        }
        with bpfload.load(planned) as rival, pytest.raises(bpfload.KernelError, match="that name"):
            rival.attach()
        assert "seven" in registered()
        session.detach()
        assert "seven" not in registered()
        if GUEST != "6.1":
            session.attach()
            assert "seven" in registered()
    assert "seven" not in registered()


def test_it_is_gone_after_sigkill(plan):
    planned = plan()
    if not (child := os.fork()):
        try:
            bpfload.load(planned).attach()
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
    was_there = "fixed_window" in registered()
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert was_there
    eventually(lambda: "fixed_window" not in registered())
