"""Serve the host's files to a guest, read-only whatever the guest does."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import socket
import struct
import subprocess
from pathlib import Path
from typing import IO

from guests.store import GuestError

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS = 0x20000
_SYS_MOUNT_SETATTR = 442
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_MOUNT_ATTR_RDONLY, _MS_PRIVATE = 1, 1 << 18
_PR_SET_PDEATHSIG = 1

# QEMU 8 dropped its own daemon for a rewritten one, with other options.
_DAEMONS = {
    "/usr/libexec/virtiofsd": (
        "--shared-dir=/",
        "--cache=always",
        "--sandbox=chroot",
        "--log-level=error",
    ),
    "/usr/lib/qemu/virtiofsd": ("-osource=/", "-ocache=always", "-osandbox=chroot,log_level=err"),
}
# Newer daemons show the host's mounts as mounts, which the guest's overlay cannot cross.
_ONE_FILESYSTEM = "--no-announce-submounts"


def start_share(socket_path: Path, log: IO[bytes]) -> subprocess.Popen[bytes]:
    daemon = next(filter(os.path.exists, _DAEMONS), None)
    if daemon is None:
        raise GuestError("virtiofsd is not installed\n  try: make setup")
    options = list(_DAEMONS[daemon])
    if _ONE_FILESYSTEM in subprocess.run([daemon, "--help"], capture_output=True, text=True).stdout:
        options.append(_ONE_FILESYSTEM)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen()
        try:
            return subprocess.Popen(
                [daemon, f"--fd={listener.fileno()}", *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                preexec_fn=_confine,
            )
        except subprocess.SubprocessError as error:
            raise GuestError(
                "cannot make a read-only view of the host's files\n"
                "  cause: that takes root, and Linux 5.12 or later\n"
                "  try: sudo"
            ) from error


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _confine() -> None:
    """Enter a mount namespace of our own, in which every mount is read-only."""
    die_with_parent()
    # The daemon holds a descriptor for each file that the guest has looked at.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, _MS_PRIVATE, 0)
    size = ctypes.c_size_t(len(attributes))
    if _libc.unshare(_CLONE_NEWNS) or _libc.syscall(
        _SYS_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, size
    ):
        raise OSError(ctypes.get_errno(), "mount_setattr")
