"""The peers, and what they need from the machine."""

import os
import re
import shutil
import subprocess
from functools import cache

from benchmarks.harness import compile_native

# A contestant whose name has one of these is a rival. Any other is ours, or there for comparison.
NAMES = ("libbpf", "bpftrace", "bcc", "perf", "strace", "py-spy")


def linked_to_libbpf(source):
    """Debian 12's own libbpf has no multi links, so this is the one in its linux-source-6.12."""
    from support.linux_source import libbpf_flags

    return compile_native(source, *libbpf_flags("-O2"))


@cache
def strace():
    """conda-forge's is years newer than Debian 12's."""
    from guests.store import conda_package

    return conda_package("strace") / "bin/strace" if shutil.which("micromamba") else "strace"


def versions():
    from support.linux_source import libbpf_headers

    header = (libbpf_headers() / "bpf/libbpf_version.h").read_text()
    found = {"libbpf": ".".join(re.findall(r"_VERSION (\d+)", header))}
    for name, program in (("bpftrace", "bpftrace"), ("perf", "perf"), ("strace", strace())):
        if shutil.which(program):
            said = subprocess.check_output([program, "--version"], text=True)
            found[name] = re.search(r"\d+\.\d+", said)[0]
    return ", ".join(f"{name} {version}" for name, version in found.items())


def mount_tracing():
    """The benchmarks run in a mount namespace of their own."""
    for kind, folder in (("tracefs", "/sys/kernel/tracing"), ("debugfs", "/sys/kernel/debug")):
        if not os.path.ismount(folder):
            subprocess.run(["mount", "-t", kind, kind, folder], check=True)


def bcc_environment(scratch):
    """bcc compiles against one tree of kernel headers, and Debian has two."""
    import support

    merged, kernel = scratch / "headers", support.kernel("6.1")
    merged.mkdir(exist_ok=True)
    for tree in (kernel.common_headers, kernel.headers):
        subprocess.run(["cp", "-rsf", tree / "include", tree / "arch", merged], check=True)
    return {"BCC_KERNEL_SOURCE": str(merged)}
