"""Hooks on sockets, netfilter and netkit, with real traffic in a network namespace of its own."""

import os
import select
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

import bpfload
from support import require
from tests.kernel.helpers import eventually, resources
from tests.kernel.test_network import datagram_arrives, with_own_loopback

pytestmark = [pytest.mark.root, pytest.mark.guest("6.12")]
HERE = "127.0.0.1"


@pytest.fixture(scope="module")
def spec(compile_bpf):
    found = bpfload.read(compile_bpf("sockets.bpf.c"))
    bpfload.load(found).close()  # or each test's child would make the imports again
    return found


@contextmanager
def attached(source, **attach):
    before = resources()
    with bpfload.load(source, attach=attach) as session:
        session.attach()
        yield session
    assert resources() == before


def connection():
    with socket.create_server((HERE, 0)) as listener:
        client = socket.create_connection(listener.getsockname(), timeout=30)
        return client, listener.accept()[0]


def test_socket_maps(spec):
    def body():
        client, server = connection()
        with attached(spec, parse="watched", echo="watched") as session:
            session.maps["watched"][0] = server
            client.send(b"there and back")
            assert client.recv(99) == b"there and back" and session.variables["parsed"] == 1
        client, server = connection()
        with attached(spec, echo_bare="watched:verdict", refuse_long="others") as session:
            session.maps["watched"][0], session.maps["others"][0] = server, client
            client.send(b"fits")
            assert client.recv(99) == b"fits"
            with pytest.raises(PermissionError):
                client.send(b"too long")
            session.detach()
            session.maps["others"][1] = sender = (pair := connection())[0]
            sender.send(b"too long")
            assert pair[1].recv(99) == b"too long"
            for each in pair:
                each.close()
        with (
            bpfload.load(spec, attach={"refuse_long": ["others"] * 2}) as session,
            pytest.raises(bpfload.KernelError, match="has such a program already"),
        ):
            session.attach()

    with_own_loopback(body)


@pytest.mark.slow
@pytest.mark.guest("6.1")
def test_socket_maps_without_links(spec):
    test_socket_maps(spec)


def test_sk_lookup_gives_every_port_to_one_socket(spec):
    def body():
        with socket.create_server((HERE, 0)) as listener:
            with attached(spec, steer="self") as session:
                session.maps["others"][0] = listener
                with socket.create_connection((HERE, 9)), listener.accept()[0] as accepted:
                    assert accepted.getsockname() == (HERE, 9)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((HERE, 9))

    with_own_loopback(body)


def test_sk_reuseport_chooses_until_its_owner_is_killed(spec):
    def receivers(sockets):
        """Which of the group get something, of datagrams from 40 ports."""
        with ExitStack() as senders:
            for _ in range(40):
                sender = senders.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                sender.sendto(b"x", (HERE, 5000))
        found = []
        while len(found) < 40:
            found += [sockets.index(s) for s in select.select(sockets, [], [], 30)[0] if s.recv(1)]
        return set(found)

    def body():
        sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(2)]
        for member in sockets:
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            member.bind((HERE, 5000))
        with attached(spec, choose=str(sockets[0].fileno())) as session:
            for chosen in (0, 1):
                session.maps["group"][0] = sockets[chosen]
                assert receivers(sockets) == {chosen}
        with pytest.raises(FileNotFoundError):  # SO_DETACH_REUSEPORT_BPF finds nothing left
            sockets[0].setsockopt(socket.SOL_SOCKET, 68, 0)
        with attached(spec, choose=str(sockets[0].fileno())) as session:
            session.maps["group"][0] = sockets[1]
            session.pin("/sys/fs/bpf/group")
        assert receivers(sockets) == {1}
        shutil.rmtree("/sys/fs/bpf/group")
        eventually(lambda: receivers(sockets) == {0, 1})
        place = f"{os.getpid()}:{sockets[0].fileno()}"
        if not (owner := os.fork()):
            try:
                session = bpfload.load(spec, attach={"choose": place})
                session.maps["group"][0] = sockets[0]
                session.attach()
                os.kill(os.getpid(), signal.SIGSTOP)
            finally:
                os._exit(1)
        try:
            assert os.WIFSTOPPED(os.waitpid(owner, os.WUNTRACED)[1])
            assert receivers(sockets) == {0}
        finally:
            os.kill(owner, signal.SIGKILL)
        eventually(lambda: receivers(sockets) == {0, 1})

    with_own_loopback(body)


def test_a_flow_dissector_sees_packets(spec):
    def body():
        with attached(spec, dissect=str(os.getpid()), rehash="lo") as session:
            assert datagram_arrives() and session.variables["hits"] >= 1

    with_own_loopback(body)


def test_netfilter(counter):
    drop = bpfload.read(counter("netfilter", 0))

    def body():
        with attached(drop, count=["ipv6:input", "ipv4:forward", "ipv4:forward"]):
            assert datagram_arrives()
        with attached(drop, count="ipv4:input:-5") as session:
            assert not datagram_arrives() and session.variables["hits"] == 1
        assert datagram_arrives()

    with_own_loopback(body)


@pytest.mark.parametrize(("side", "network"), [("primary", "10.0.0"), ("peer", "10.0.1")])
def test_netkit_sees_what_its_side_sends(counter, side, network):
    spec = bpfload.read(counter(f"netkit/{side}", 2))  # NETKIT_DROP
    commands = """link add near type netkit
        address add 10.0.0.1/24 dev near
        address add 10.0.1.1/24 dev nk0
        link set near up
        link set nk0 up"""

    def body():
        with open("/proc/sys/net/ipv6/conf/default/disable_ipv6", "w") as file:
            file.write("1")
        subprocess.run([require("ip"), "-batch", "-"], input=commands, text=True, check=True)
        with attached(spec, count="near") as session, socket.socket(type=socket.SOCK_DGRAM) as udp:
            for each in ("10.0.0", "10.0.1", network):
                udp.sendto(b"x", (f"{each}.2", 9))
            assert session.variables["hits"] == 2
        with (
            bpfload.load(spec, attach={"count": "nk0"}) as session,
            pytest.raises(bpfload.KernelError, match="the primary's name"),
        ):
            session.attach()

    with_own_loopback(body)


def test_lsm_cgroup_rules_over_its_cgroup_alone(spec):
    os.mkdir(group := "/sys/fs/cgroup/ruled")

    def body():
        with attached(spec, forbid=group):
            assert datagram_arrives()
            with open(f"{group}/cgroup.procs", "w") as file:
                file.write("0")
            with pytest.raises(PermissionError):
                datagram_arrives()
        assert datagram_arrives()

    with_own_loopback(body)
    os.rmdir(group)
    assert bpfload.plan(spec, only="forbid").unattached == {"forbid": "--attach forbid=CGROUP_PATH"}
