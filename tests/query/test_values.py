"""Formats, against what values.c passes: in hits, keys, conditions, JSON and section names."""

import errno
import os
import re
import signal

import pytest

import bpfload
from bpfload.lang.render import render

pytestmark = pytest.mark.root

RECEIVER = r"""
#define SEC(name) __attribute__((section(name), used))
char LICENSE[] SEC("license") = "GPL";
struct buffers { char text[5]; unsigned char data[5]; } got;
int ports;

SEC("args=struct;exec=PROGRAM;a=take text=buffer:string[length] data=buffer:bytes[length - 2]"
    " if length == 5 && buffer[0] == 'h' && text ~ \"h*o\"")
int take(void *ctx, int err, struct buffers *a) { got = *a; return 0; }

SEC("exec=PROGRAM;b=reach to:port if size > 0 && to->sa_family == AF_INET6")
int reach(void *ctx, int err, int port) { ports += port; return 0; }
"""


@pytest.fixture(scope="module")
def program(compile_native):
    return compile_native("values.c", "-w")


@pytest.fixture(scope="module")
def run(program):
    def run(*definitions, argv=(), **options):
        """The hits by the name of their probe, or the counts by their keys."""
        with bpfload.probe(*definitions, binary=program, **options) as query:
            query.spawn([program, *argv]).wait()
            if "by" in options:
                return {tuple(row.key.values()): row.count for row in query.counts()}
            hits = list(query)
        return {hit.probe: [other for other in hits if other.probe == hit.probe] for hit in hits}

    return run


def column(hits, name):
    return [hit.args[name] for hit in hits]


def text(hits, name):
    return [render(hit.shown[name]) for hit in hits]


@pytest.mark.also_guest("6.1")
def test_a_buffer_gives_exactly_its_length_and_nothing_behind_it(run):
    hits = run(
        "take text=buffer:string[length] data=buffer:bytes[length]",
        'equal=take length if length >= 0 && length != 5 && buffer:bytes[length] == "a\\0b\\xff"',
        'glob=take length if length < 5 && length > 0 && buffer:string[length] ~ "*ge"',
        "fixed tag=packet->tag:string one=packet->one:string more=packet->tag:string[9] "
        'tail->data:string edge->name:string all=*packet:bytes same=(edge->name == "edge")',
        "fill%return before=entry(buffer:string[length]) after=buffer:string[$retval]",
        string_size=8,
    )
    assert text(hits["take"], "text") == [
        '"hello"', r'"a\x00b\xff"', '""', '"edge"', "<missing>", "<missing>", '"xxxxxxxx"...',
    ]  # fmt: skip
    assert column(hits["take"], "data")[:3] == [b"hello".hex(), "610062ff", ""]
    assert [hit.truncated for hit in hits["take"]] == [[]] * 6 + [["text", "data"]]
    assert column(hits["equal"], "length") == column(hits["glob"], "length") == [4]
    (fixed,) = hits["fixed"]
    assert fixed.truncated == ["more"]
    assert fixed.args == {
        "tag": "abcd", "one": "e", "more": "abcd", "data": "longer", "name": "edge", "same": 1,
        "all": b"abcdesecret\0\0".hex(),
    }  # fmt: skip
    assert [hit.args for hit in hits["fill%return"]] == [
        {"before": "old te", "after": "new"},
        {"before": "ne", "after": None},
    ]


def test_keys_of_a_given_length(run):
    counts = run("take if length > 3", by="buffer:string[length > 4 ? 2 : 1]", where="length < 6")
    assert counts == {("he",): 1, ("a",): 1, ("e",): 1, ("ed",): 1}


@pytest.mark.also_guest("6.1")
def test_addresses_and_ports(run):
    hits = run(
        "reach to all=*to asked=to:sockaddr[size] ip=to:ip port=to:port raw=to:raw",
        'v6=reach size if size > 12 && size < 99 && to:ip == "2001:db8::/32" && to:port == 443',
        'v4=reach size if size > 12 && size < 99 && to:ip == "192.0.2.7"',
        "meet *peer v6 a=peer->raw:ip b=peer->v6:ip c=any:ip[16] d=peer->v4:raw peer->port:port "
        'e=+20(peer):ip near=(peer->raw:ip == "10.0.0.0/8") far=(peer->v6 != "2001:db8::1:2")',
    )
    reach, places = hits["reach"], ["192.0.2.7:8080", "[2001:db8::1:2]:443", "unix:/run/app.sock"]
    assert text(reach, "to") == [*places, "AF_UNIX", "AF_NETLINK", "0x0"]
    assert text(reach, "all")[:3] == places
    assert column(reach, "asked") == [*places, "unix:@app", "AF_NETLINK", None]
    assert column(reach, "ip") == ["192.0.2.7", "2001:db8::1:2", *[None] * 4]
    assert column(reach, "port") == [8080, 443, *[None] * 4]
    # Without a format, JSON has the value itself.
    assert [hex(pointer) for pointer in column(reach, "to")] == text(reach, "raw")
    assert reach[1].args["all"].keys() == {"sa_family", "sa_data"}
    assert (column(hits["v4"], "size"), column(hits["v6"], "size")) == ([16], [28])
    assert {name: render(value) for name, value in hits["meet"][0].shown.items()} == {
        "peer": "{v4=192.0.2.7, v6=2001:db8::1:2, raw=50462986, port=13568}",
        "v6": "2001:db8::1:2", "a": "10.1.2.3", "b": "2001:db8::1:2", "c": "2001:db8::1:2",
        "d": "{s_addr=117571776}", "port": "53", "e": "10.1.2.3", "near": "1", "far": "0",
    }  # fmt: skip
    assert run("reach if size > 12", by="to") == {(place,): 1 for place in places}


def test_errors_and_flags(run):
    hits = run(
        "fail error:errno result:errno word=%di:errno",
        'again=fail result if error:errno == EAGAIN && error == -EAGAIN && error:errno != "EIO"',
        "allow access method asked=access:flags bare=method:raw flags:open_flags number:signal",
        'some=allow number if flags & O_CREAT && number:signal == "SIGKILL" && access & READ '
        "&& (int)method > DELETE + 0 * EXECUTE",
    )
    assert column(hits["fail"], "error") == column(hits["fail"], "word") == ["ENOENT", "EAGAIN", 0]
    assert column(hits["fail"], "result") == ["EACCES", 2, -5000]
    assert [hit.values["error"] for hit in hits["fail"]] == [errno.ENOENT, -errno.EAGAIN, 0]
    assert column(hits["again"], "result") == [2]
    allow = hits["allow"]
    assert (text(allow, "access"), column(allow, "access")) == (["READ|EXECUTE", "66"], [9, 66])
    assert (text(allow, "method"), text(allow, "bare")) == (["3", "PUT"], ["3", "1"])
    assert column(allow, "asked") == ["READ|EXECUTE", "WRITE|0x40"]
    assert column(allow, "flags") == ["O_WRONLY|O_CREAT|O_CLOEXEC", "O_RDONLY|0x40000000"]
    assert allow[0].values["flags"] == os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC
    assert column(allow, "number") == ["SIGKILL", 99]
    assert column(hits["some"], "number") == [signal.SIGKILL]


def test_functions_have_names_after_a_fork_an_exec_and_the_exit(run, program, cli):
    hits = run("call handler any:symbol *all", argv=["again"])["call"]
    assert column(hits, "any")[1::2] == ["abort"] * 2
    assert text(hits, "handler") == ["on_read", "on_write"] * 2
    assert set(text(hits, "all")) == {"{first=on_read, rest=[on_write, 0x0]}"}
    assert all(isinstance(address, int) for address in column(hits, "handler"))
    counts = run("call", by="handler:symbol", argv=["again"])
    assert counts == {("on_read",): 2, ("on_write",): 2}
    counts = run("call if handler == on_read || handler != &on_write", by="handler:symbol")
    assert counts == {("on_read",): 1}
    table = cli("probe", "-x", program, "call", "--by", "handler", "--", program).stdout
    assert sorted(table.split()[3::2]) == ["on_read", "on_write"]


def test_a_section_name_takes_formats(program, compile_bpf):
    with bpfload.load(compile_bpf(RECEIVER.replace("PROGRAM", str(program)))) as session:
        session.spawn([program]).wait()
        assert session.variables["got"] == {"text": "hell", "data": b"hel\0\0"}
        assert session.variables["ports"] == 443


@pytest.mark.guest("6.12")
def test_a_tcp_connect_is_shown_as_address_and_port(program, cli):
    result = cli(
        "probe", "tcp_v4_connect uaddr", "tcp_v6_connect uaddr",
        "syscalls:sys_enter_connect uservaddr",
        "tcp_connect v4=sk->__sk_common.skc_daddr:ip v6=sk->__sk_common.skc_v6_daddr "
        "port=sk->__sk_common.skc_dport:port ops=sk->__sk_common.skc_prot:symbol sk->sk_data_ready",
        "sock:inet_sock_set_state family daddr daddr_v6 dport newstate if newstate == TCP_SYN_SENT",
        "--", program, "connect",
    )  # fmt: skip
    v4, v6 = re.search(r"ports (\d+) (\d+)", result.stderr).groups()
    ready = "sk_data_ready=sock_def_readable"
    assert [line.split("] ", 1)[1] for line in result.stdout.splitlines()] == [
        f"syscalls:sys_enter_connect uservaddr=127.0.0.1:{v4}",
        f"tcp_v4_connect uaddr=127.0.0.1:{v4}",
        "sock:inet_sock_set_state family=AF_INET daddr=127.0.0.1 daddr_v6=::ffff:127.0.0.1 "
        f"dport={v4} newstate=TCP_SYN_SENT",
        f"tcp_connect v4=127.0.0.1 v6=::ffff:127.0.0.1 port={v4} ops=tcp_prot {ready}",
        f"syscalls:sys_enter_connect uservaddr=[::1]:{v6}",
        f"tcp_v6_connect uaddr=[::1]:{v6}",
        "sock:inet_sock_set_state family=AF_INET6 daddr=0.0.0.0 daddr_v6=::1 "
        f"dport={v6} newstate=TCP_SYN_SENT",
        f"tcp_connect v4=0.0.0.0 v6=::1 port={v6} ops=tcpv6_prot {ready}",
    ]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("take buffer:bytes", "try: buffer:bytes[LENGTH]"),
        ("take buffer:string[-1]", "the length -1 is negative"),
        ("take buffer:erno", "try: errno"),
        ("allow flags:open_flag", "try: open_flags"),
        ("allow flags:flags", "int has no names for its bits"),
        ("allow flags:bytes[2]", "try: &flags:bytes[2]"),
        ('allow if method == "PTU"', "try: PUT"),
        ("meet any:ip", ":ip[4] or :ip[16]"),
        ('meet if peer->raw:ip == "10.1.2"', "'10.1.2' is no IP address"),
        ('meet if peer->raw:ip == "::1"', "which is IPv6"),
        ('reach if to:sockaddr == "::1"', "cannot compare a socket address"),
    ],
)
def test_a_format_that_does_not_fit_says_why(program, definition, message):
    with pytest.raises(bpfload.BpfError) as caught:
        bpfload.probe(definition, binary=program)
    assert message in str(caught.value)
    assert "^" in caught.value.excerpt
