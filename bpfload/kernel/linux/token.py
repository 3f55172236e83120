"""BPF tokens, with which a user namespace may load what the owner of a bpffs has delegated."""

from __future__ import annotations

import os
import struct

from bpfload import proc
from bpfload.formats.abi.bpf import BpfCommand
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Fd

VARIABLE, DEFAULT_FOLDER = "LIBBPF_BPF_TOKEN_PATH", "/sys/fs/bpf"
# Where in its attr each command has its flags, and the token's descriptor.
_PLACES = {
    BpfCommand.MAP_CREATE: (16, 76),
    BpfCommand.PROG_LOAD: (44, 144),
    BpfCommand.BTF_LOAD: (32, 36),
}
_F_TOKEN_FD = 1 << 16


def folder() -> str:
    return os.environ.get(VARIABLE, DEFAULT_FOLDER)


def create() -> Fd:
    with Fd(os.open(folder(), os.O_RDONLY | os.O_DIRECTORY), folder()) as mount:
        attr = struct.pack("=II", 0, mount.fileno())
        return Fd(syscall.invoke("bpf", BpfCommand.TOKEN_CREATE, attr, len(attr)), "BPF token")


def add_to(attr: bytearray, command: BpfCommand) -> Fd | None:
    """Put a token in a request, if there is one to be had. Close it afterwards.

    Each request gets its own, which costs microseconds, so that no descriptor lacks an owner.
    """
    try:
        token = create()
    except OSError:  # if the request is refused, `diagnosis` says why
        return None
    flags_at, fd_at = _PLACES[command]
    (flags,) = struct.unpack_from("=I", attr, flags_at)
    struct.pack_into("=I", attr, flags_at, flags | _F_TOKEN_FD)
    struct.pack_into("=i", attr, fd_at, token.fileno())
    return token


def diagnosis() -> tuple[str, str]:
    """Why the kernel may deny a request from a user namespace, and the remedy."""
    try:
        token = create()
    except OSError as error:
        why = (
            f"{folder()} gives no BPF token: {error.strerror}"
            if folder()
            else f"${VARIABLE} is empty"
        )
        cause = f"capabilities inside a user namespace do not count for BPF, and {why}"
        return cause, f"the machine's own root; or a delegated bpffs there, or in ${VARIABLE}"
    with token:
        facts = proc.fields(f"/proc/self/fdinfo/{token.fileno()}")
    kinds = ("cmds", "maps", "progs", "attachs")
    if limited := [f"delegate_{kind}" for kind in kinds if facts.get(f"allowed_{kind}") != "any"]:
        remedy = f"a mount with more in {' or '.join(limited)}"
        return f"the BPF token of {folder()} does not allow it", remedy
    cause = "a BPF token covers loading, and not perf events, tracefs or opening by id"
    return cause, "a raw_tp, tp_btf, fentry, uprobe or network hook; or the machine's own root"
