"""What the peers need from the machine."""

import subprocess


def bcc_environment(scratch):
    """bcc compiles against one tree of kernel headers, and Debian has two."""
    import support

    merged, kernel = scratch / "headers", support.kernel("6.1")
    merged.mkdir(exist_ok=True)
    for tree in (kernel.common_headers, kernel.headers):
        subprocess.run(["cp", "-rsf", tree / "include", tree / "arch", merged], check=True)
    return {"BCC_KERNEL_SOURCE": str(merged)}
