"""What the peers need from the machine."""

import os
import subprocess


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
