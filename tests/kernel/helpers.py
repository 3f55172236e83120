"""Isolation for a test's body, and views of the kernel that do not go through bpfload."""

import ctypes
import json
import os
import subprocess
import sys
import time
import traceback

from support import require

NEW_MOUNTS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x20000000, 0x40000000
READ_ANY_FILE, PERFMON, BPF = 2, 38, 39  # the first, for a checkout in root's home
HEADER = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>
char LICENSE[] SEC("license") = "GPL";
"""
_RECURSIVELY_PRIVATE = 0x4000 | 0x40000
libc = ctypes.CDLL(None, use_errno=True)


def in_child(body, namespaces=0):
    """Run `body` in a forked child with namespaces of its own. Its failure is the test's."""
    sys.stdout.flush()
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, "the child failed: see its captured stderr"
        return
    status = 1
    try:
        assert libc.unshare(namespaces) == 0
        if namespaces & NEW_MOUNTS:
            assert libc.mount(None, b"/", None, _RECURSIVELY_PRIVATE, None) == 0
        in_child(body) if namespaces & NEW_PIDS else body()
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(status)


def mount(kind, path):
    assert libc.mount(kind.encode(), os.fsencode(path), kind.encode(), 0, None) == 0


def bpftool(*arguments):
    command = [require("bpftool"), "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout or "null")


def fdinfo(fd):
    with open(f"/proc/self/fdinfo/{fd}") as file:
        return dict(line.rstrip("\n").split(":\t", 1) for line in file if ":\t" in line)


def resources():
    """This process's descriptors, kernel mappings and children."""
    with open("/proc/self/maps") as file:
        mappings = [line for line in file if "anon_inode" in line]
    with open(f"/proc/self/task/{os.getpid()}/stat") as file:
        pid = int(file.read().split()[0])
    return sorted(os.listdir("/proc/self/fd")), mappings, children(pid)


def children(pid):
    found = []
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{entry}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == pid:
                    found.append(int(entry))
        except OSError:
            continue
    return found


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def keep_only(*capabilities):
    """Become an ordinary user with these capabilities."""
    mask = sum(1 << bit for bit in capabilities)
    assert libc.prctl(8, 1, 0, 0, 0) == 0  # PR_SET_KEEPCAPS
    os.setuid(65534)
    sets = (ctypes.c_uint32 * 6)(
        *(word % 2**32 for word in (mask, mask, 0, mask >> 32, mask >> 32, 0))
    )
    assert libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), sets) == 0
    assert libc.prctl(4, 1, 0, 0, 0) == 0  # PR_SET_DUMPABLE, or /proc/self stays root's
