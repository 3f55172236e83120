"""Asks the kernel what it can do, by trying. Versions mislead, as distributions backport."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Callable
from functools import cache

from bpfload.asm import opcodes as op
from bpfload.asm.builder import R0, Listing
from bpfload.asm.encoding import encode
from bpfload.asm.insn import Insn
from bpfload.errors import KernelError
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.btf.types import GLOBAL, Kind
from bpfload.kernel.host import tracefs
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.linux.syscall import Argument, word
from bpfload.objects.spec import BPF_F_SLEEPABLE, CONTEXT_TAG

PMU_FOLDER = "/sys/bus/event_source/devices"
_NOT_FOR_US = (errno.EPERM, errno.EACCES, errno.ENOENT, errno.ENODEV, errno.EROFS, errno.ENOSYS)
_ANSWERS = (errno.EINVAL, errno.E2BIG, errno.EOPNOTSUPP, errno.EBADF, errno.ENOENT, errno.ESRCH)


def has(feature: str) -> bool | None:
    """None where the kernel would not say, as without privilege."""
    try:
        return _probe(feature)
    except OSError:
        return None


def can_define_uprobes() -> bool:
    """Whether this process may write to uprobe_events in tracefs."""
    try:
        with explained("cannot open uprobe_events in tracefs"), tracefs.root() as root:
            # O_TRUNC would remove everybody's.
            os.close(os.open("uprobe_events", os.O_WRONLY | os.O_APPEND, dir_fd=root))
    except KernelError as error:
        if error.errno not in _NOT_FOR_US:
            raise
        return False
    return True


def pmu_type(name: str) -> int | None:
    try:
        with open(f"{PMU_FOLDER}/{name}/type", "rb") as file:
            return int(file.read())
    except FileNotFoundError:
        return None


@cache
def _probe(feature: str) -> bool:
    try:
        return _PROBES[feature]()
    except OSError as error:
        if error.errno in _ANSWERS:
            return False
        raise


def _program(
    prog_type: ProgType, attach_type: int = 0, helper: Helper | None = None, flags: int = 0
) -> Fd:
    a = Listing()
    if helper:
        a.call(helper)
    a.mov(R0, 0)
    a.exit()
    return bpf.load_program(
        "bpfload_feature", prog_type, a.to_bytes(), attach_type=attach_type, flags=flags
    )


def _link_errno(program: Fd, target: int, kind: int, layout: str = "", *extra: Argument) -> int:
    """How a link that cannot succeed fails, which tells how far the kernel understood it."""
    try:
        bpf.create_link("trial link", program.fileno(), target, kind, layout, *extra).close()
    except OSError as error:
        if error.errno not in _ANSWERS:
            raise
        return error.errno
    return 0


def _bpf_cookie() -> bool:
    _program(ProgType.TRACEPOINT, helper=Helper.get_attach_cookie).close()
    return True


def _sleepable(prog_type: ProgType) -> bool:
    _program(prog_type, flags=BPF_F_SLEEPABLE).close()
    return True


def _arg_ctx() -> bool:
    """Whether a global function may pass on its tagged `void *` to a helper, as the context."""
    from bpfload.formats.btf.writer import BtfWriter

    types = BtfWriter()
    number = types.integer("int", 4, signed=True)
    prototype = types.prototype(number, [("ctx", types.pointer(0))])
    caller, callee = (types.add(Kind.FUNC, name, prototype, vlen=GLOBAL) for name in ("f", "g"))
    types.add(Kind.DECL_TAG, CONTEXT_TAG, callee, [0])
    end, call = Insn(op.JMP | op.EXIT), op.JMP | op.CALL
    code = [Insn(call, src=op.PSEUDO_CALL, imm=1), end, Insn(call, imm=Helper.get_func_ip), end]
    functions = struct.pack("=4I", 0, caller, 2, callee)
    with bpf.load_btf(types.to_bytes()) as btf:
        try:
            bpf.load_program(
                "bpfload_feature", ProgType.KPROBE, encode(code), btf_fd=btf.fileno(),
                func_info=functions,
            ).close()  # fmt: skip
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
            return False
    return True


def _perf_link() -> bool:
    with _program(ProgType.TRACEPOINT) as program:
        return _link_errno(program, -1, AttachType.PERF_EVENT) == errno.EBADF


def _kprobe_multi() -> bool:
    kind, name = AttachType.TRACE_KPROBE_MULTI, b"no such function"
    with _program(ProgType.KPROBE, kind) as program:
        names = word(name).to_bytes(8, "little")
        return _link_errno(program, 0, kind, "IIQ", 0, 1, names) in (errno.ESRCH, errno.ENOENT)


def _uprobe_multi(pid: int = 0, expected: int = errno.EBADF) -> bool:
    kind = AttachType.TRACE_UPROBE_MULTI
    with _program(ProgType.KPROBE, kind) as program:
        fields = (b"/", bytes(8), None, None, 1, 0, pid)
        return _link_errno(program, 0, kind, "QQQQIIi", *fields) == expected


def _shadow_stacks() -> bool:
    with open("/proc/cpuinfo", "rb") as file:
        return b" user_shstk" in next((line for line in file if line.startswith(b"flags")), b"")


_PROBES: dict[str, Callable[[], bool]] = {
    "kprobes": lambda: os.path.exists(f"{PMU_FOLDER}/kprobe"),
    "uprobes": lambda: os.path.exists(f"{PMU_FOLDER}/uprobe"),
    "kprobe_multi": _kprobe_multi,
    "uprobe_multi": _uprobe_multi,
    # The first multi links took a pid to mean one thread. The fix also began to refuse pid -1.
    "uprobe_multi_pid": lambda: _uprobe_multi() and _uprobe_multi(-1, errno.EINVAL),
    "sleepable_uprobes": lambda: _sleepable(ProgType.KPROBE),
    "sleepable_tracepoints": lambda: _sleepable(ProgType.TRACEPOINT),
    "bpf_cookie": _bpf_cookie,
    "perf_link": _perf_link,
    "arg_ctx": _arg_ctx,
    "shadow_stacks": _shadow_stacks,
}
