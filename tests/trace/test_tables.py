"""The descriptions, against the kernel's own, its headers and strace's."""

import hashlib
import re
import subprocess
from pathlib import Path

import pytest

from bpfload.formats.abi import syscalls
from bpfload.formats.abi.constants import constants
from bpfload.kernel.host import tracefs
from bpfload.planner import python_walker
from bpfload.trace.descriptions import descriptions
from bpfload.trace.selection import selected_slots
from bpfload.trace.setup import OBJECT
from bpfload.trace.tables import slots
from support import CHECKOUT, require

ABIS = ("x86_64", "i386", "arm64")
HEADERS = """
asm/prctl.h dirent.h fcntl.h linux/bpf.h linux/close_range.h linux/falloc.h linux/fiemap.h
linux/futex.h linux/io_uring.h linux/kcmp.h linux/keyctl.h linux/membarrier.h linux/mempolicy.h
linux/net.h linux/netlink.h linux/openat2.h linux/perf_event.h linux/seccomp.h linux/sockios.h
netinet/in.h netinet/tcp.h netinet/udp.h poll.h sched.h signal.h stdio.h sys/epoll.h sys/eventfd.h
sys/fanotify.h sys/file.h sys/inotify.h sys/ioctl.h sys/ipc.h sys/mman.h sys/mount.h linux/fs.h
sys/prctl.h sys/ptrace.h sys/random.h sys/resource.h sys/socket.h sys/stat.h sys/time.h
sys/timerfd.h sys/uio.h sys/wait.h sys/xattr.h unistd.h
"""
# What libc lacks, or gives another value than the kernel's.
NOT_IN_LIBC = re.compile(
    r"-1|O_LARGEFILE|SA_RESTORER|(SEM|MSG|SHM)[A-Z]+|CLONE_(CLEAR_SIGHAND|INTO_CGROUP)"
    r"|F_[GS]ETLKW?64|MADV_COLLAPSE|STATX_DIOALIGN|PTRACE_(PEEK|POKE)USR"
)
NOT_ON_ARM64 = re.compile("ARCH_|MAP_32BIT|PTRACE_[GS]ETREGS$")


@pytest.mark.parametrize("abi", ABIS)
def test_every_call_is_described(abi):
    assert [n for n in syscalls.numbers(abi) if descriptions().signature(abi, n) is None] == []


@pytest.mark.parametrize(("abi", "machine"), [("x86_64", "x86_64"), ("arm64", "aarch64")])
def test_numbers_and_constants_are_the_headers(abi, machine, compile_native):
    lines = ["#define _GNU_SOURCE", "#include <sys/syscall.h>"]
    lines += [f"#include <{h}>" for h in HEADERS.split() if abi == "x86_64" or "asm/" not in h]
    for name, number in syscalls.numbers(abi).items():
        check = f'_Static_assert(__NR_{name} == {number}, "{name}");'
        lines += (
            [f"#ifdef __NR_{name}", check, "#endif"]
            if number > 450 or name in ("uprobe", "uretprobe")
            else [check]
        )
    for _, members in constants(abi).values():
        for word, _, value, prefix in members:
            name = prefix + word
            if not NOT_IN_LIBC.fullmatch(name) and not (
                abi == "arm64" and NOT_ON_ARM64.match(name)
            ):
                same = f"(unsigned)(long){name} == {value % (1 << 32)}u"
                lines.append(f'_Static_assert({same}, "{name}");')
    assert len(lines) > 1000
    compile_native("\n".join(lines) + "\n", "-c", machine=machine)


@pytest.mark.root
@pytest.mark.also_guest("6.12", "arm64")
def test_arguments_have_the_kernels_names_and_order():
    abi = "arm64" if "aarch64" in subprocess.check_output(["uname", "-m"], text=True) else "x86_64"
    wrong, compared = {}, 0
    for group, event in tracefs.events():
        if group != "syscalls" or not event.startswith("sys_enter_"):
            continue
        name = event.removeprefix("sys_enter_").removeprefix("arm64_")
        name = {**syscalls.TRACEFS_NAMES, "fadvise64_64": "fadvise64"}.get(name, name)
        fields = tracefs.read(f"events/syscalls/{event}/format").partition("__syscall_nr;")[2]
        theirs = re.findall(r"field:(?!__data_loc).*?(\w+);", fields)
        theirs = [n for n in theirs if (name, n) not in UNUSED]
        assert name in syscalls.numbers(abi)
        ours = list(descriptions().signature(abi, name).arguments)
        compared += 1
        if ours != theirs and not (name in RENAMED and len(ours) == len(theirs)):
            wrong[name] = theirs
    assert (wrong, compared > 280) == ({}, True)


UNUSED = {("getcpu", "unused"), ("preadv", "pos_h"), ("pwritev", "pos_h")}
# The kernel reads these only if a bit of the command says so; otherwise they hold anything.
UNUSED |= {("bpf", "uattr_common"), ("bpf", "size_common")}
# These names differ between architectures.
RENAMED = {"personality"}


def selected(*expressions):
    chosen = set(selected_slots(expressions, ("x86_64",)))
    return {name for slot, name in slots(("x86_64",)) if slot in chosen}


def test_selection():
    assert selected("open*, close", "trace=newstat") == {
        "open", "openat", "openat2", "open_tree", "open_tree_attr", "open_by_handle_at", "close",
        "stat",
    }  # fmt: skip
    assert selected() - selected("!futex,read") == {"futex", "read"}
    assert selected("%network", "!send*") == {n for n in selected("net") if n[:4] != "send"}
    assert 511 in selected_slots(["!read"], ("x86_64",)), "unknown numbers are not read"


@pytest.mark.parametrize("name", ["file", "network", "process", "memory", "desc"])
def test_classes_cover_straces(name):
    """strace has no way to list a class, so make each call in a way that fails or does nothing."""
    safe = "openat statx chdir readlink socket sendto bind wait4 kill mprotect madvise brk dup"
    numbers = [syscalls.numbers("x86_64")[call] for call in safe.split()]
    script = f"syscall($_, 0x7ffffff1, 0, 0, 0, 0, 0) for {tuple(numbers)}"
    argv = [require("strace"), "-e", f"%{name}", require("perl"), "-e", script]
    log = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
    seen = set(re.findall(r"^(\w+)\(", log, re.M))
    assert seen
    assert seen <= selected(f"%{name}")
    assert not (set(safe.split()) - seen) & selected(f"%{name}")


def test_the_shipped_objects_are_built_from_these_sources(tmp_path):
    native, objects = CHECKOUT / "native", [Path(OBJECT), Path(python_walker.OBJECT)]
    sources = [native / "trace_wire.h", *sorted((native / "bpf").iterdir())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest().encode()
    assert all(digest in path.read_bytes() for path in objects), "run scripts/build-tracer"
    require("clang", "llvm-strip")
    subprocess.run([CHECKOUT / "scripts" / "build-tracer", tmp_path], check=True)
    stamp = re.compile(digest + rb"[^\0]*")
    for path in objects:
        shipped, fresh = path.read_bytes(), (tmp_path / path.name).read_bytes()
        if stamp.search(fresh)[0] == stamp.search(shipped)[0]:  # the same compiler
            assert fresh == shipped
