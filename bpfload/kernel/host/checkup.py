"""What this kernel and this user can do, found by trying, and how to get the rest."""

from __future__ import annotations

import errno
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from bpfload import proc, text
from bpfload.asm.builder import R0, Listing
from bpfload.errors import BpfError, UnsupportedError
from bpfload.formats.abi.bpf import AttachType, BpfCommand, MapType, ProgType
from bpfload.formats.btf.types import Kind
from bpfload.formats.elf.file import ElfFile
from bpfload.kernel.host import features, tracefs
from bpfload.kernel.host.target import live_target
from bpfload.kernel.linux import bpf, perf, token
from bpfload.kernel.linux.refusals import privileges, refusal
from bpfload.objects.clang import find_clang
from bpfload.perfdata.attr import CPU_CLOCK, DISABLED, SOFTWARE, Attr
from bpfload.target import Target
from bpfload.tuples import NamedTuple

LOADING = "loading programs"
_AS_ROOT = "sudo bpfload doctor"


class Check(NamedTuple):
    name: str
    ok: bool | None  # None where this user may not try
    detail: str
    needed_for: str
    remedy: str


class _Lacking(Exception):
    """The detail, and perhaps a better remedy than the table's."""


class _Unknown(Exception):
    pass


def checks() -> Iterator[Check]:
    """Try each thing that some feature needs."""
    if sys.platform != "linux":
        remedy = "sites, inspect, explain, asm, disasm, step and report, which run anywhere"
        raise UnsupportedError("BPF programs can be loaded only on Linux", remedy=remedy)
    target = live_target()
    for name, attempt, needed_for, remedy in _CHECKS:
        try:
            yield Check(name, True, attempt(target), needed_for, "")
        except _Unknown:
            yield Check(name, None, "cannot be tried with these privileges", needed_for, _AS_ROOT)
        except _Lacking as lack:
            detail, remedy = (*lack.args, remedy)[:2]
            yield Check(name, False, detail, needed_for, remedy)
        except (OSError, BpfError) as error:
            if isinstance(error, OSError):
                unsupported = {errno.EINVAL: ("the kernel does not know it", remedy)}
                error = refusal(name, error, unsupported)
            yield Check(name, False, error.cause or error.what, needed_for, error.remedy or remedy)


def _load(prog_type: ProgType, attach_type: int = 0, btf_id: int = 0) -> None:
    a = Listing()
    a.mov(R0, 0)
    a.exit()
    bpf.load_program(
        "bpfload_doctor", prog_type, a.to_bytes(), attach_type=attach_type, attach_btf_id=btf_id
    ).close()


def _require_loading() -> None:
    try:
        _load(ProgType.TRACEPOINT)
    except OSError:
        raise _Unknown from None


def _loading(target: Target) -> str:
    _load(ProgType.TRACEPOINT)
    way = f" by the token of {token.folder()}" if proc.in_user_namespace() else ""
    return f"as uid {os.geteuid()}{way}, on Linux {target.release} for {target.arch.name}"


def _lockdown(target: Target) -> str:
    level = privileges().lockdown
    if level == "confidentiality":
        raise _Lacking("lockdown=confidentiality")
    if not os.path.exists("/sys/kernel/security/lockdown"):
        return "no lockdown is shown in /sys/kernel/security"
    return f"lockdown={level}"


def _feature(name: str, target: Target) -> str:
    answer = features.has(name)
    if answer is None:
        raise _Unknown
    if not answer:
        raise _Lacking("this kernel lacks it")
    return ""


def _ring_buffer(target: Target) -> str:
    _require_loading()
    bpf.create("trial", BpfCommand.MAP_CREATE, "IIII", MapType.RINGBUF, 0, 0, mmap.PAGESIZE).close()
    return ""


def _btf_hook(prog_type: ProgType, kind: AttachType, name: str, target: Target) -> str:
    _require_loading()
    btf = target.hook_btf()
    found = btf.first(name, Kind.FUNC, Kind.TYPEDEF) if btf else None
    if not found:
        raise _Lacking(f"the kernel's BTF has no {name}" if btf else "the kernel has no BTF")
    try:
        _load(prog_type, kind, found.id)
    except PermissionError:
        raise _Lacking("the kernel refuses to load such programs, though it takes others") from None
    return ""


def _lsm(target: Target) -> str:
    _btf_hook(ProgType.LSM, AttachType.LSM_MAC, "bpf_lsm_file_open", target)
    active = text.decode(proc.read("/sys/kernel/security/lsm")).strip()
    if not active:
        return "they load; securityfs is not mounted, to tell whether they would run"
    if "bpf" not in active.split(","):
        raise _Lacking("bpf is not among the active modules", f"boot with lsm={active},bpf")
    return ""


def _sampling(target: Target) -> str:
    clock = Attr(SOFTWARE, CPU_CLOCK, period=10**9, flags=DISABLED)
    perf.open_event(clock, 0, -1).close()
    return ""


def _tracepoints(target: Target) -> str:
    return f"{len(tracefs.events())} events"


def _kernel_btf(target: Target) -> str:
    if target.hook_btf() is None:
        raise _Lacking("there is no /sys/kernel/btf/vmlinux")
    return f"also of {len(target.modules())} modules" if target.modules() else ""


def _kernel_dwarf(target: Target) -> str:
    path = target.debug_file()
    package = f"linux-image-{target.release}-dbg (Debian), its -dbgsym (Ubuntu) or kernel-debuginfo"
    remedy = f"install {package}, or give --vmlinux FILE"
    if path is None:
        raise _Lacking("no vmlinux with DWARF was found", remedy)
    if target.build_id() not in (None, ElfFile.open(path).build_id):
        raise _Lacking(f"{path} is of another build", remedy)
    return path


def _kernel_addresses(target: Target) -> str:
    symbols = target.kallsyms()
    if symbols is None:
        raise _Lacking("/proc/kallsyms cannot be read", "a kernel with CONFIG_KALLSYMS")
    if not any(symbol.address for symbol in symbols.named("_stext")):
        raise _Lacking("/proc/kallsyms shows them as zeros")
    return ""


def _mounted(kind: str, target: Target) -> str:
    mounts = map(str.split, text.decode(proc.read("/proc/self/mounts")).splitlines())
    places = [words[1] for words in mounts if words[2:3] == [kind]]
    if not places:
        raise _Lacking("it is not mounted")
    return places[0]


_fentry = partial(_btf_hook, ProgType.TRACING, AttachType.TRACE_FENTRY, "bpf_fentry_test1")
_tp_btf = partial(_btf_hook, ProgType.TRACING, AttachType.TRACE_RAW_TP, "btf_trace_sched_switch")

# Name, attempt, what needs it, and how to get it.
_CHECKS: tuple[tuple[str, Callable[[Target], str], str, str], ...] = (
    (LOADING, _loading, "run, probe, trace and check", "a kernel with CONFIG_BPF_EVENTS"),
    ("reading kernel memory", _lockdown, "kernel probes and trace", "boot with lockdown=integrity"),
    ("tracepoints", _tracepoints, "tracepoint sections", "a kernel with CONFIG_FTRACE"),
    ("kprobes", partial(_feature, "kprobes"), "probes in the kernel",
     "a kernel with CONFIG_KPROBE_EVENTS; tracepoints may serve instead"),
    ("uprobes", partial(_feature, "uprobes"), "probes in programs, and USDT",
     "a kernel with CONFIG_UPROBE_EVENTS"),
    ("BTF tracepoints", _tp_btf, "tp_btf sections", "Linux 5.5 with BTF; or raw_tp sections"),
    ("fentry", _fentry, "fentry, fexit and fmod_ret sections",
     "a kernel with BTF and ftrace that allows them; or kprobes"),
    ("LSM", _lsm, "lsm sections", "a kernel with CONFIG_BPF_LSM"),
    ("sampling", _sampling, "record, and perf_event sections", "a kernel with CONFIG_PERF_EVENTS"),
    ("ring buffer", _ring_buffer, "probe and trace", "Linux 5.8"),
    ("cookies", partial(_feature, "bpf_cookie"), "USDT", "Linux 5.15"),
    ("uprobe multi links", partial(_feature, "uprobe_multi"), "uprobes without root",
     "Linux 6.6"),
    ("kprobe multi links", partial(_feature, "kprobe_multi"), "attaching many kprobes quickly",
     "Linux 5.18 with CONFIG_FPROBE"),
    ("kernel types", _kernel_btf, "CO-RE, and kernel arguments without debug info",
     "a kernel with CONFIG_DEBUG_INFO_BTF, or --btf FILE"),
    ("kernel debug info", _kernel_dwarf, "the kernel's lines, locals and inlined functions", ""),
    ("kernel addresses", _kernel_addresses, "kernel stacks and globals",
     "run as root or with CAP_SYSLOG, and keep kernel.kptr_restrict below 2"),
    ("cgroup v2", partial(_mounted, "cgroup2"), "--cgroup", "mount -t cgroup2 none /sys/fs/cgroup"),
    ("bpffs", partial(_mounted, "bpf"), "--pin", "mount -t bpf none /sys/fs/bpf"),
    ("clang", lambda _: find_clang(), "running a .c file", "apt install clang libbpf-dev"),
)  # fmt: skip
