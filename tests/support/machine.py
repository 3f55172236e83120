"""Where the tests run, and what they need from that machine."""

import ctypes
import importlib.util
import os
from contextlib import contextmanager
from pathlib import Path

from guests.kernels import KERNELS
from guests.store import CHECKOUT, find_tool

SHARED = CHECKOUT.parent / "shared"
GUEST = os.environ.get("BPFLOAD_GUEST")


def kernel(name=None):
    """The files of a guest kernel: by default the running one, or 6.1 on the host."""
    if not GUEST:
        require("apt-get", "dpkg-deb")
    return KERNELS[name or GUEST or "6.1"]


def keep_mounts_private():
    """perf mounts tracefs wherever it runs. This keeps that out of the machine's mount table."""
    new_namespace, recursive, private = 0x20000, 0x4000, 1 << 18
    libc = ctypes.CDLL(None)
    if not GUEST and os.geteuid() == 0:
        assert libc.unshare(new_namespace) == 0, "cannot make a mount namespace"
        assert libc.mount(None, b"/", None, ctypes.c_ulong(recursive | private), None) == 0


@contextmanager
def setting(path, value):
    assert GUEST, "only a guest's settings may change"
    before = Path(path).read_text()
    Path(path).write_text(str(value))
    try:
        yield
    finally:
        Path(path).write_text(before)


def unavailable(reason):
    """Skip the test, except in CI, where nothing may be missing."""
    import pytest

    if os.environ.get("CI"):
        pytest.fail(f"{reason} (CI is set, so this is no skip)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require(*needs, root=False, module=None):
    """Insist on tools (bare names) and files (paths), and return the path of the first."""
    if root and os.geteuid() != 0:
        unavailable("needs root")
    if module and importlib.util.find_spec(module) is None:
        unavailable(f"needs the Python module {module}")
    found = [_locate(need) for need in needs]
    return found[0] if found else None


def _locate(need):
    is_file = isinstance(need, Path) or "/" in need
    path = need if is_file else find_tool(need)
    if path is None or not os.path.exists(path):
        unavailable(f"needs {need}")
    return Path(path)
