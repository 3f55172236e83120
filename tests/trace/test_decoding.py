"""What calls.c passed is what the tracer shows."""

import os
import signal
import stat
import subprocess

import pytest

from bpfload.trace.events import Exit, Signal
from support import GUEST, unavailable
from tests.trace.helpers import calls_in, only, scenes, trace

pytestmark = [pytest.mark.root, pytest.mark.also_guest("6.1", "6.12", "arm64")]

SCENES = ["files", "sockets", "signals", "threads", "int80", "strings", "refused", "untouched_exec"]
X86 = os.uname().machine == "x86_64"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scenes")


@pytest.fixture(scope="module")
def has_32_bit_calls(program):
    return X86 and subprocess.run([program, "int80"]).returncode == 0


@pytest.fixture(scope="module")
def events(program, folder, has_32_bit_calls):
    names = [name if name != "int80" or has_32_bit_calls else "" for name in SCENES]
    return trace([program, *names], cwd=folder, fd_paths=True)


@pytest.fixture(scope="module")
def scene(events):
    return scenes(events, SCENES)


def test_starts_at_the_commands_own_execve(events, program):
    first = events[0]
    assert (first.name, first.ret, first.comm) == ("execve", 0, os.path.basename(program)[:15])
    assert first.args["filename"] == str(program)
    assert first.args["argv"][:3] == [str(program), "files", "sockets"]
    assert first.args["argv"][-1] == "untouched_exec"


def test_flags_and_modes(scene, folder):
    opened = only(scene["files"], "openat")
    assert opened.args == {
        "dfd": -100, "filename": "made", "flags": os.O_RDWR | os.O_CREAT | os.O_TRUNC, "mode": 0o640
    }  # fmt: skip
    assert str(opened) == (
        f'openat(dfd: CWD<{folder}>, filename: "made", flags: RDWR|CREAT|TRUNC, mode: 0640)'
        f" = {opened.ret}<{folder}/made>"
    )
    assert "offset: -2, whence: END) = 4" in str(only(scene["files"], "lseek"))


def test_buffers_end_where_the_result_says(scene):
    files = scene["files"]
    assert only(files, "pread64").args["buf"] == b"cdef"
    assert only(files, "readlinkat").args["buf"] == "made"
    assert only(files, "writev").args["vec"] == [
        {"iov_base": b"abc", "iov_len": 3}, {"iov_base": b"def", "iov_len": 3}
    ]  # fmt: skip
    assert only(files, "preadv").args["vec"] == [
        {"iov_base": b"bc", "iov_len": 2}, {"iov_base": b"def", "iov_len": 8}
    ]  # fmt: skip
    written = only(files, "write")
    assert (written.args["buf"], written.truncated) == ((b"0123456789" * 4)[:32], ["buf"])
    assert '01"..., count: 40' in str(written)


def test_output_structs(scene, folder):
    files = scene["files"]
    status = only(files, "newfstatat").args["statbuf"]
    assert (stat.S_IFMT(status["st_mode"]), status["st_size"]) == (stat.S_IFREG, 6)
    assert only(files, "getcwd").args["buf"] == str(folder)
    reader, writer = only(files, "pipe2").args["fildes"]
    assert only(files, "write").args["fd"] == writer
    assert f"[{{fd: {reader}, events: IN|OUT, revents: IN}}]" in str(
        calls_in(files, "poll", "ppoll")[0]
    )
    assert f"inp: [{reader}, {writer}] => [{reader}]" in str(only(files, "pselect6"))
    assert "cmd: FIONREAD, arg: [40]" in str(only(files, "ioctl"))
    assert only(files, "epoll_pwait").args["events"] == [{"events": 1, "data": 0x1234}]


def test_a_failed_call_has_no_output(scene):
    call = only(scene["files"], "wait4")
    assert (call.errno, call.args["stat_addr"], call.unreadable) == ("ECHILD", None, ())
    assert "stat_addr: 0x" in str(call)


def test_input_structs(scene):
    files = scene["files"]
    assert "how: {flags: RDONLY, mode: 0, resolve: BENEATH}" in str(calls_in(files, "openat2")[0])
    lock = "cmd: SETLK, arg: {l_type: WRLCK, l_whence: SET, l_start: 3, l_len: 4}"
    assert lock in str(only(files, "fcntl"))
    attr = only(files, "perf_event_open").args["attr_uptr"]
    assert {name: value for name, value in attr.items() if value} == {
        "type": 99, "size": 64, "exclude_hv": 1, "precise_ip": 2
    }  # fmt: skip
    assert "config2" not in attr, "it lies beyond the size that the caller gave"


def test_paths_behind_fds(scene, folder):
    files = scene["files"]
    assert only(files, "fsync").paths == {"fd": f"{folder}/made (deleted)"}
    assert only(files, "write").paths["fd"].startswith("pipe:[")
    assert only(files, "fdatasync").paths == {"fd": os.readlink("/proc/self/ns/uts")}
    assert only(files, "eventfd2").paths == {"ret": "anon_inode:[eventfd]"}
    assert only(files, "memfd_create").paths == {"ret": "/memfd:memory (deleted)"}
    assert only(scene["sockets"], "listen").paths["fd"].startswith("socket:[")


def test_socket_addresses(scene):
    sockets = scene["sockets"]
    bound = only(sockets, "getsockname").args["usockaddr"]
    addresses = [call.args["uservaddr"] for call in calls_in(sockets, "connect")]
    assert bound["port"] > 0
    assert addresses == [
        {"family": 2, "port": bound["port"], "addr": "127.0.0.1"},
        {"family": 1, "path": "no-socket"},
        {"family": 1, "abstract": "hidden"},
        {"family": 10, "port": 443, "addr": "2001::9"},
    ]
    assert only(sockets, "accept4").args["upeer_sockaddr"]["addr"] == "127.0.0.1"
    assert "level: TCP, optname: NODELAY" in str(only(sockets, "setsockopt"))
    for name, size in ("sendmsg", 4), ("recvmsg", 16):
        message = only(sockets, name).args["msg"]
        assert message["msg_iov"] == [{"iov_base": b"ping", "iov_len": size}]


def test_an_address_that_did_not_fit_is_not_made_up(scene):
    call = only(scene["sockets"], "getpeername")
    assert "addr" not in call.args["usockaddr"]
    assert call.truncated == ["usockaddr"]
    assert "usockaddr_len: [4] => [16]" in str(call)


def test_long_paths(scene):
    whole = "".join("/" if at % 100 == 99 else chr(ord("a") + at % 26) for at in range(5000))
    assert only(scene["strings"], "chdir").args["filename"] == whole[:4000]
    too_long = only(scene["strings"], "mkdirat")
    assert (too_long.args["pathname"], too_long.truncated) == (whole[:4096], ["pathname"])


def test_odd_bytes_are_escaped_and_recoverable(scene):
    call = only(scene["strings"], "unlinkat")
    name = b'caf\xc3\xa9-\xff\xfe-\x1b[2J\xc2\x9b\xe2\x80\xae"\\\n'
    assert call.args["pathname"].encode("utf-8", "surrogateescape") == name
    assert r'"café-\xff\xfe-\x1b[2J\xc2\x9b\xe2\x80\xae\"\\\n"' in str(call)


def test_a_string_on_an_untouched_page_is_read_at_the_exit(scene):
    call = only(scene["strings"], "truncate")
    assert (call.args["path"], call.errno) == ("never-touched", "ENOENT")


def test_an_execve_from_an_untouched_page_has_its_path_and_argv(scene):
    call = only(scene["untouched_exec"], "execve")
    assert (call.args["filename"], call.args["argv"]) == ("/bin/true", ["/bin/true", "second"])


def test_unreadable_is_not_empty(scene):
    bad, empty = only(scene["strings"], "chroot"), only(scene["strings"], "fchownat")
    assert (bad.args["filename"], bad.unreadable, bad.errno) == (None, ["filename"], "EFAULT")
    assert str(bad) == "chroot(filename: <unreadable>) = -1 EFAULT (Bad address)"
    assert (empty.args["filename"], empty.unreadable) == ("", ())


def test_an_unknown_number_prints_raw(scene):
    call = only(scene["strings"], "syscall_1000")
    assert (list(call.args.values()), call.errno) == ([1, 2, 3, 4, 5, 6], "ENOSYS")


def test_a_call_that_seccomp_refuses(scene):
    call = only(scene["refused"], "chdir")
    assert (call.args["filename"], call.errno) == ("forbidden", "EACCES")


def test_signals_and_exits(scene):
    events = scene["signals"]
    pid = only(events, "kill").pid
    first, second = [event for event in events if isinstance(event, Signal)]
    assert (first.name, first.sender) == ("SIGUSR1", pid)
    assert (second.name, second.address) == ("SIGSEGV", 16)
    exits = [(e.pid, e.status, e.signal) for e in events if isinstance(e, Exit)]
    waits = calls_in(events, "wait4")
    assert exits == [(waits[0].ret, 7, None), (waits[1].ret, None, "SIGSEGV")]
    assert [call.args["stat_addr"] for call in waits] == [7 << 8, signal.SIGSEGV]
    assert "stat_addr: [exited with 7]" in str(waits[0])
    assert only(events, "rt_sigaction").args["act"]["sa_mask"] == [signal.SIGUSR2]
    assert only(events, "exit_group").ret is None


def test_each_threads_calls_come_in_order(scene):
    calls = calls_in(scene["threads"], "getpgid")
    assert len({call.pid for call in calls}) == 1
    orders = [[c.args["pid"] for c in calls if c.tid == tid] for tid in {c.tid for c in calls}]
    assert orders == [list(range(100, 0, -1))] * 3


def insist_on_32_bit_calls(has_32_bit_calls):
    if not has_32_bit_calls:
        (unavailable if GUEST else pytest.skip)("this kernel runs no i386 code")


@pytest.mark.skipif(not X86, reason="i386 is decoded on x86-64")
def test_the_table_is_chosen_for_each_call(scene, has_32_bit_calls):
    insist_on_32_bit_calls(has_32_bit_calls)
    call = only(scene["int80"], "read")
    assert (call.args["buf"], call.args["count"], call.ret) == (b"thirty-two", 64, 10)
    assert not calls_in(scene["int80"], "close")


@pytest.mark.skipif(not X86, reason="i386 is decoded on x86-64")
def test_a_32_bit_program(compile_native, has_32_bit_calls):
    insist_on_32_bit_calls(has_32_bit_calls)
    flags = "-m32", "-nostdlib", "-static", "-fno-pie", "-fno-stack-protector"
    events = trace([compile_native("i386.c", *flags)], fd_paths=True)[:9]
    assert [part["iov_base"] for part in only(events, "writev").args["vec"]] == [b"ab", b"cde"]
    assert only(events, "ftruncate64").args["length"] == (1 << 32) + 5
    assert only(events, "fstat64").args["statbuf"]["st_size"] == (1 << 32) + 5
    assert only(events, "nanosleep").args["rqtp"] == {"tv_sec": 0, "tv_nsec": 1234}
    connect = "CONNECT, args: {fd: -1, uservaddr: {family: INET, port: 80, addr: 127.0.0.1}"
    assert connect in str(only(events, "socketcall"))
    assert only(events, "mmap").ret == 0xC0000000
    assert (events[-1].args["argv"], events[-1].ret) == (["true", "from-32"], 0)
