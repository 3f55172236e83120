"""Debian kernels in QEMU. Only the standard library is used, so any Python 3.10 can run this."""
