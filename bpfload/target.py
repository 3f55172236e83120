"""What a kernel offers. This class holds captured facts; `host` supplies the running kernel's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from bpfload.formats.abi.arch import Arch
from bpfload.formats.btf.table import Btf
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.formats.kallsyms import Kallsyms

Feature = Literal[
    "kprobes",  # the kprobe PMU
    "uprobes",
    "kprobe_multi",
    "uprobe_multi",
    "sleepable_uprobes",
    "sleepable_tracepoints",  # at system calls
    "bpf_cookie",
    "perf_link",
    "arg_ctx",  # the verifier knows a global function's context by that tag
    "shadow_stacks",  # a program may have x86's second stack, for return addresses
    "forced_shadow_stacks",  # the traced one may have it, even if its files are not marked for it
    "sys_admin",  # the caller has that capability
    "uprobe_events",  # the caller may define uprobes in tracefs, and link programs to them
    "global_pids",  # the caller's pids are known to be those that BPF programs see
    "syscall_wrapper",  # system calls are named as in Arch.syscall_prefix
]


class PidNamespace(NamedTuple):
    """A pid namespace, as bpf_get_ns_current_pid_tgid takes it."""

    device: int
    inode: int


class Target:
    """A method gives None for what cannot be learned, for example without root."""

    def __init__(
        self,
        arch: Arch,
        *,
        release: str = "",
        btf: Btf | None = None,
        module_btf: Mapping[str, Btf] | None = None,
        kallsyms: Kallsyms | None = None,
        config: Mapping[str, str] | None = None,
        tracepoints: Collection[tuple[str, str]] | None = None,
        features: Mapping[Feature, bool] | None = None,
        debug_files: Mapping[str | None, str] | None = None,
        pid: int | None = None,
    ) -> None:
        self.arch, self.release = arch, release
        # The process whose root folder and mappings decide what a binary's name means.
        self.pid = pid
        self.is_for_command = False  # only a command is traced, so no call began before its probes
        self.prefers_running = True  # to a file that has replaced the one that this process runs
        self._btf, self._module_btf = btf, module_btf or {}
        self._kallsyms, self._config, self._tracepoints = kallsyms, config, tracepoints
        self._features, self._debug_files = features or {}, debug_files or {}

    def btf(self) -> Btf | None:
        """The running kernel's types, or those of `--btf FILE`. CO-RE and prologues use these."""
        return self._btf

    def hook_btf(self) -> Btf | None:
        """The types whose ids the kernel itself knows, for fentry and its kin, kfuncs and ksyms."""
        return self.btf()

    def modules(self) -> Sequence[str]:
        """The loaded modules that have BTF."""
        return list(self._module_btf)

    def module_btf(self, module: str) -> Btf | None:
        return self._module_btf.get(module)

    def program_btf(self, program_id: int) -> Btf | None:
        """The types of a loaded BPF program, for freplace and for fentry on BPF code."""
        return None

    def kallsyms(self) -> Kallsyms | None:
        return self._kallsyms

    def kernel_code(self, address: int, size: int) -> bytes | None:
        """The running kernel's instructions, as they are after it has patched them."""
        return None

    def traceable_functions(self) -> Collection[str] | None:
        """What ftrace, and so a kprobe multi link, can hook. Namesakes are each listed."""
        return None

    def config(self) -> Mapping[str, str] | None:
        """CONFIG_ names and their values, as the config file spells them."""
        return self._config

    def tracepoints(self, group: str = "*", event: str = "*") -> list[tuple[str, str]] | None:
        """The tracepoints that match two globs, in order."""
        if self._tracepoints is None:
            return None
        known = sorted(self._tracepoints)
        return [(g, e) for g, e in known if fnmatchcase(g, group) and fnmatchcase(e, event)]

    def tracepoint_format(self, group: str, event: str) -> str | None:
        """The text of its format file."""
        return None

    def pid_namespace(self) -> PidNamespace | None:
        """The caller's, unless that is the first one, whose pids are the kernel's own."""
        return None

    def cgroup_label(self, field: str) -> Callable[[int], str]:
        """The function from a cgroup's id to its "container", "pod", "namespace" or "unit"."""
        return lambda number: ""

    def has(self, feature: Feature) -> bool | None:
        return self._features.get(feature)

    def fexit_frames(self) -> int | None:
        """How many frames of an fexit program's stack come before the function's caller.

        It is 0 where that is unclear, and None where fexit is not known to work.
        """
        return None

    def possible_cpus(self) -> int:
        return 1

    def debug_file(self, module: str | None = None) -> str | None:
        """The ELF file with the DWARF of the kernel (`--vmlinux FILE`) or of a module."""
        return self._debug_files.get(module)

    def build_id(self, module: str | None = None) -> bytes | None:
        """That of the running kernel or module, to check debug info against."""
        return None

    def version(self) -> int:
        """LINUX_VERSION_CODE."""
        numbers = self.release.partition("-")[0].partition("+")[0].split(".")
        major, minor, patch = ([int(n) if n.isdecimal() else 0 for n in numbers] + [0, 0])[:3]
        return major << 16 | minor << 8 | min(patch, 255)
