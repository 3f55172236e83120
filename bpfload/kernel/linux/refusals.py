"""Says why the kernel refused, and what to do about it."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from bpfload import proc, text
from bpfload.errors import KernelError
from bpfload.tuples import NamedTuple

Hints = Mapping[int, tuple[str, str]]  # errno -> cause, remedy

ENOTSUPP = 524  # the kernel's own, which leaks out of bpf(2)
CAP_SYS_ADMIN, CAP_PERFMON, CAP_BPF = 21, 38, 39
LOCKED_DOWN = ("kernel lockdown forbids tracing the kernel", "boot with lockdown=integrity")
_NEWER_KERNEL = ("this kernel does not support it", "`bpfload doctor`, to see what it offers")
_COMMON: Hints = {
    errno.EMFILE: ("this process has too many open files", "raise `ulimit -n`, or probe less"),
    errno.ENOMEM: ("the kernel is out of memory, or this cgroup is", "smaller maps or buffers"),
    errno.ENOSYS: ("the system call is missing, or a sandbox blocks it", "`bpfload doctor`"),
    errno.EOPNOTSUPP: _NEWER_KERNEL,
    ENOTSUPP: _NEWER_KERNEL,
}


class Privileges(NamedTuple):
    capabilities: int
    in_user_namespace: bool = False
    lockdown: str = "none"
    memlock: int | None = None  # the limit, where the kernel charges BPF memory to it
    seccomp: bool = False
    perf_paranoia: int = 2

    def has(self, capability: int) -> bool:
        return bool(self.capabilities & (1 << capability | 1 << CAP_SYS_ADMIN))


def privileges() -> Privileges:
    status = proc.fields("/proc/self/status")
    lockdown = (
        text.decode(proc.read("/sys/kernel/security/lockdown")).partition("[")[2].partition("]")[0]
    )
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    release = tuple(int(n) for n in os.uname().release.split(".")[:2] if n.isdecimal())
    charged = release < (5, 11) and limit != resource.RLIM_INFINITY
    return Privileges(
        int(status.get("CapEff", "0"), 16),
        proc.in_user_namespace(),
        lockdown or "none",
        limit if charged else None,
        status.get("Seccomp", "0") != "0",
        int(proc.read("/proc/sys/kernel/perf_event_paranoid") or 2),
    )


def why_denied(have: Privileges) -> tuple[str, str]:
    """The cause of EPERM or EACCES, and the remedy."""
    needed = {"CAP_BPF": CAP_BPF, "CAP_PERFMON": CAP_PERFMON}
    if missing := [name for name, bit in needed.items() if not have.has(bit)]:
        cause = f"no privilege: this process lacks {' and '.join(missing)}"
        return cause, "run as root (sudo), or with CAP_BPF and CAP_PERFMON"
    if have.in_user_namespace:
        from bpfload.kernel.linux import token

        return token.diagnosis()
    if have.lockdown == "confidentiality":
        return LOCKED_DOWN
    if have.memlock is not None:
        cause = f"this kernel charges BPF memory to the memlock limit, of {have.memlock} bytes"
        return cause, "ulimit -l unlimited"
    if not have.has(CAP_SYS_ADMIN) and have.perf_paranoia > 2:
        cause = f"with kernel.perf_event_paranoid={have.perf_paranoia}, CAP_PERFMON is not enough"
        return cause, "run as root (sudo), or sysctl kernel.perf_event_paranoid=2"
    if not have.has(CAP_SYS_ADMIN):
        return "this step needs more than CAP_BPF and CAP_PERFMON", "run as root (sudo)"
    if have.seccomp:
        return "a seccomp filter probably forbids it", "a container that allows bpf and perf events"
    return "a security module or the object's own flags forbid it", "look in the kernel's log"


def refusal(what: str, error: OSError, hints: Hints | None = None) -> KernelError:
    code = error.errno or 0
    hint = (hints or {}).get(code) or _COMMON.get(code)
    if not hint and code in (errno.EPERM, errno.EACCES):
        hint = why_denied(privileges())
    cause, remedy = hint or (error.strerror or str(error), "")
    name = errno.errorcode.get(code, "ENOTSUPP" if code == ENOTSUPP else str(code))
    return KernelError(what, f"{cause} ({name})", remedy, errno=code)


@contextmanager
def explained(what: str, hints: Hints | None = None) -> Iterator[None]:
    """Turn an OSError into a KernelError."""
    try:
        yield
    except OSError as error:
        raise refusal(what, error, hints) from None
