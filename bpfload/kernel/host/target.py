"""The running kernel as a Target. Each fact is read, and its module imported, on first use."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from bpfload import proc, text
from bpfload.errors import BpfError, FormatError, KernelError, UsageError, within
from bpfload.formats.abi.arch import Arch, by_name
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.formats.elf.headers import is_elf
from bpfload.formats.elf.notes import build_id_in
from bpfload.kernel.host import cpus
from bpfload.kernel.linux.refusals import CAP_SYS_ADMIN, explained, privileges
from bpfload.target import Feature, PidNamespace, Target

if TYPE_CHECKING:
    from bpfload.formats.elf.file import ElfFile
    from bpfload.formats.kallsyms import Kallsyms

BTF_FOLDER = "/sys/kernel/btf"
_VMLINUX_PLACES = (
    "/usr/lib/debug/boot/vmlinux-{}",
    "/usr/lib/debug/lib/modules/{}/vmlinux",
    "/usr/lib/debug/boot/vmlinux-{}.debug",
    "/lib/modules/{}/build/vmlinux",
    "/boot/vmlinux-{}",
)
_MODULE_PLACES = ("/usr/lib/debug/lib/modules/{}", "/lib/modules/{}")


def live_target(
    *,
    btf: str | os.PathLike[str] | None = None,
    vmlinux: str | os.PathLike[str] | None = None,
    pid: int | None = None,
    arch: Arch | str | None = None,
) -> Target:
    """`btf` and `vmlinux` name files to use in place of the kernel's own types and debug info.

    For another architecture or system the running kernel says nothing, and only the files count.
    """
    chosen = arch if isinstance(arch, Arch) else by_name(arch)
    types = read_btf(btf) if btf else None
    if vmlinux and not os.path.isfile(vmlinux):
        raise UsageError(f"there is no file {os.fspath(vmlinux)}", remedy="the path of a vmlinux")
    files: dict[str | None, str] = {None: os.fspath(vmlinux)} if vmlinux else {}
    if sys.platform == "linux" and chosen is by_name():
        return LiveTarget(chosen, release=os.uname().release, btf=types, debug_files=files, pid=pid)
    return Target(chosen, btf=types or _embedded_btf(files.get(None)), debug_files=files, pid=pid)


def read_btf(path: str | os.PathLike[str]) -> Btf:
    """From raw BTF, or from an ELF file that has some."""
    with within(os.fspath(path)):
        try:
            with open(path, "rb") as file:
                magic = file.read(4)
                if not is_elf(magic):
                    return Btf(magic + file.read(1 << 30))
        except OSError as error:
            raise UsageError("cannot read BTF", error.strerror or "") from None
        if found := _embedded_btf(os.fspath(path)):
            return found
        raise FormatError("the file has no .BTF section", remedy="add one with `pahole -J`")


class LiveTarget(Target):
    def btf(self) -> Btf | None:
        return self._btf or self._own_btf or self._debug_btf

    def hook_btf(self) -> Btf | None:
        return self._own_btf

    def modules(self) -> Sequence[str]:
        names = os.listdir(BTF_FOLDER) if os.path.isdir(BTF_FOLDER) else []
        return sorted(set(names) - {"vmlinux"})

    def module_btf(self, module: str) -> Btf | None:
        module = module.replace("-", "_")
        if module not in self._module_btf and (data := _contents(f"{BTF_FOLDER}/{module}")):
            self._module_btf = {**self._module_btf, module: Btf(data, self._own_btf)}
        return self._module_btf.get(module)

    def program_btf(self, program_id: int) -> Btf | None:
        from bpfload.formats.abi.bpf import BpfCommand
        from bpfload.kernel.linux import bpf

        try:
            with bpf.open_by_id(BpfCommand.PROG_GET_FD_BY_ID, program_id) as program:
                btf_id = bpf.program_info(program.fileno()).btf_id
            with bpf.open_by_id(BpfCommand.BTF_GET_FD_BY_ID, btf_id) as btf:
                return Btf(bpf.btf_data(btf.fileno()))
        except OSError:
            return None

    def kallsyms(self) -> Kallsyms | None:
        if self._kallsyms is None and (data := _contents("/proc/kallsyms")):
            from bpfload.formats.kallsyms import Kallsyms

            self._kallsyms = Kallsyms(data)
        return self._kallsyms

    def kernel_code(self, address: int, size: int) -> bytes | None:
        from bpfload.kernel.host import kcore

        return kcore.read(address, size)

    def traceable_functions(self) -> Collection[str] | None:
        return self._traceable

    def config(self) -> Mapping[str, str] | None:
        if self._config is None and (data := self._config_file()):
            lines = (line.partition("=") for line in text.decode(data).splitlines())
            self._config = {name: value for name, _, value in lines if name.startswith("CONFIG_")}
        return self._config

    def tracepoints(self, group: str = "*", event: str = "*") -> list[tuple[str, str]] | None:
        from bpfload.kernel.host import tracefs

        try:
            if not set(group + event) & set("*?[/\0"):
                with tracefs.root() as folder:
                    if os.access(f"events/{group}/{event}/id", os.F_OK, dir_fd=folder):
                        return [(group, event)]
            self._tracepoints = self._tracepoints or tracefs.events()
        except KernelError:
            return None
        return super().tracepoints(group, event)

    def tracepoint_format(self, group: str, event: str) -> str | None:
        from bpfload.kernel.host import tracefs

        with suppress(KernelError):
            return tracefs.read(f"events/{group}/{event}/format")
        return None

    def pid_namespace(self) -> PidNamespace | None:
        own = proc.pid_namespace()
        if own is None or own.st_ino == proc.FIRST_PID_NAMESPACE:
            return None
        # The kernel's own encoding of a device number is not that of stat.
        return PidNamespace(os.major(own.st_dev) << 20 | os.minor(own.st_dev), own.st_ino)

    def cgroup_label(self, field: str) -> Callable[[int], str]:
        from bpfload.kernel.host.cgroups import cgroup_names

        names = cgroup_names()
        return lambda number: str(getattr(names[number], field))

    def has(self, feature: Feature) -> bool | None:
        from bpfload.kernel.host import features

        if feature == "global_pids":
            return not proc.in_pid_namespace()
        if feature == "uprobe_events":
            return self._can_define_uprobes
        if feature == "forced_shadow_stacks":
            if self.pid is None:  # a command inherits our environment
                return "glibc.cpu.x86_shstk=on" in os.environ.get("GLIBC_TUNABLES", "")
            status = proc.fields(f"{proc.living_folder(self.pid)}/status")
            return "shstk" in status.get("x86_Thread_features", "")
        if feature == "sys_admin":
            return (have := privileges()).has(CAP_SYS_ADMIN) and not have.in_user_namespace
        if feature != "syscall_wrapper":
            return features.has(feature)
        name = self.arch.syscall_prefix + "bpf"
        if self._own_btf and self._own_btf.find(name, Kind.FUNC):
            return True
        symbols = self.kallsyms()
        return bool(symbols.named(name)) if symbols else None

    def fexit_frames(self) -> int | None:
        return self._fexit_frames

    def possible_cpus(self) -> int:
        return len(cpus.possible())

    def debug_file(self, module: str | None = None) -> str | None:
        if given := self._debug_files.get(module):
            return given
        # Debian's headers bring a vmlinux that has nothing but BTF.
        files = self._installed(module)
        found = (elf for elf in files if elf.section(".debug_info") or elf.section(".zdebug_info"))
        return next((elf.path for elf in found), None)

    def build_id(self, module: str | None = None) -> bytes | None:
        path = "/sys/kernel/notes"
        if module:
            path = f"/sys/module/{module.replace('-', '_')}/notes/.note.gnu.build-id"
        return build_id_in(_contents(path))

    def version(self) -> int:
        return self._version

    @cached_property
    def _version(self) -> int:
        # Debian and Ubuntu keep the release's third number at 0, and give the real one elsewhere.
        words = text.decode(_contents("/proc/version_signature")).split()[2:3]
        words += os.uname().version.partition("Debian ")[2].split()[:1]
        return Target(self.arch, release=words[0] if words else self.release).version()

    @cached_property
    def _own_btf(self) -> Btf | None:
        path = f"{BTF_FOLDER}/vmlinux"
        # sysfs reads a page at a time. Since Linux 6.16 the file can be mapped instead.
        with (
            suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as mapped,
        ):
            return Btf(mapped)
        data = _contents(path)
        return Btf(data) if data else None

    @cached_property
    def _debug_btf(self) -> Btf | None:
        if given := self._debug_files.get(None):
            return _embedded_btf(given)
        running = self.build_id()
        # A tree that has been built again since would give wrong offsets.
        ours = (
            elf for elf in self._installed(None) if not running or elf.build_id in (None, running)
        )
        return next(filter(None, (_embedded_btf(elf.path) for elf in ours)), None)

    @cached_property
    def _can_define_uprobes(self) -> bool | None:
        from bpfload.kernel.host import features

        return self.has("perf_link") and self.has("sys_admin") and features.can_define_uprobes()

    @cached_property
    def _fexit_frames(self) -> int | None:
        from bpfload.kernel.host.fexit import frames_below_caller

        return frames_below_caller(self._own_btf) if self._own_btf else None

    @cached_property
    def _traceable(self) -> Collection[str] | None:
        from bpfload.kernel.host import tracefs

        try:
            lines = tracefs.read("available_filter_functions").splitlines()
        except KernelError:
            return None
        names = (line.partition(" ")[0] for line in lines)
        return [name for name in names if not name.startswith("__ftrace_invalid_address__")]

    def _config_file(self) -> bytes | None:
        if plain := _contents(f"/boot/config-{self.release}"):
            return plain
        import zlib

        packed = _contents("/proc/config.gz")
        return zlib.decompress(packed, wbits=31) if packed else None

    def _installed(self, module: str | None) -> Iterator[ElfFile]:
        """The ELF files that lie where packages and builds put this kernel or module."""
        from bpfload.formats.elf.file import ElfFile

        places = []
        if build_id := self.build_id(module):
            places += [f"/usr/lib/debug/.build-id/{build_id[:1].hex()}/{build_id[1:].hex()}.debug"]
        if module:
            places += self._module_files(module)
        else:
            places += [place.format(self.release) for place in _VMLINUX_PLACES]
        for place in filter(os.path.isfile, places):
            try:
                elf = ElfFile.open(place)
            except BpfError:  # not for this user, or a boot image
                continue
            yield elf

    def _module_files(self, module: str) -> list[str]:
        wanted = module.replace("-", "_") + ".ko"
        tops = [place.format(self.release) for place in _MODULE_PLACES]
        if given := self._debug_files.get(None):
            tops.insert(0, os.path.join(os.path.dirname(given), "kernel"))
        for top in tops:
            for folder, _, names in os.walk(top):
                for name in names:
                    if name.replace("-", "_").removesuffix(".debug") == wanted:
                        return [os.path.join(folder, name)]
        return []


def _embedded_btf(path: str | None) -> Btf | None:
    if path is None:
        return None
    from bpfload.formats.elf.file import ElfFile

    elf = ElfFile.open(path)
    section = elf.section(".BTF")
    data = elf.contents(section) if section else b""
    return Btf(data) if data else None


def _contents(path: str) -> bytes:
    with explained(f"cannot read {path}"):
        return proc.read(path)
