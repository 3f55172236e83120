"""A Target captured from the miniature kernel in kernel-fixtures/mini. It needs no root."""

import functools
import shutil
from pathlib import Path
from typing import NamedTuple

from bpfload.formats.abi import arch
from bpfload.formats.btf.table import Btf
from bpfload.formats.kallsyms import Kallsyms
from bpfload.target import Target
from guests.store import CHECKOUT, once, output
from support.compilers import compile_native
from support.machine import require

# How far kallsyms lies from the addresses in vmlinux, as after KASLR.
SLIDE = 0x1A00000
MODULE = "widget"

_SOURCES = CHECKOUT / "kernel-fixtures/mini"
_FLAGS = ("-fno-pic", "-fno-asynchronous-unwind-tables", "-fno-eliminate-unused-debug-types")
# For each machine: where the kernel is linked, where its module is loaded, and compiler flags.
_LAYOUTS = {
    "x86_64": (0xFFFFFFFF81000000, 0xFFFFFFFFC0400000, ["-mcmodel=kernel", "-mno-red-zone"]),
    "aarch64": (0xFFFF800080000000, 0xFFFF80007A000000, ["-mgeneral-regs-only"]),
}
_TRACEPOINTS = {
    "raw_syscalls": ["sys_enter", "sys_exit"],
    "sched": ["sched_process_exec", "sched_process_exit", "sched_process_fork", "sched_switch"],
    "syscalls": [
        f"sys_{edge}_{call}"
        for edge in ("enter", "exit")
        for call in ("getppid", "lseek", "openat", "read", "write")
    ],
}
_FEATURES = ("kprobes", "uprobes", "bpf_cookie", "perf_link", "syscall_wrapper")
_MULTI_LINKS = ("kprobe_multi", "uprobe_multi")


class MiniKernel(NamedTuple):
    machine: str
    vmlinux: Path  # with DWARF and BTF
    module: Path
    btf: Path
    module_btf: Path
    kallsyms: Path

    def target(self, **changes):
        """`changes` replace arguments of Target: `btf=None`, say."""
        btf = Btf(self.btf.read_bytes())
        facts = {
            "release": "6.1.0-mini",
            "btf": btf,
            "module_btf": {MODULE: Btf(self.module_btf.read_bytes(), btf)},
            "kallsyms": Kallsyms(self.kallsyms.read_bytes()),
            "config": {"CONFIG_HZ": "250", "CONFIG_KPROBES": "y", "CONFIG_LSM": '"bpf"'},
            "tracepoints": [(group, e) for group, events in _TRACEPOINTS.items() for e in events],
            "features": dict.fromkeys(_FEATURES, True) | dict.fromkeys(_MULTI_LINKS, False),
            "debug_files": {None: str(self.vmlinux), MODULE: str(self.module)},
        }
        return Target(arch.by_name(self.machine), **facts | changes)


@functools.cache
def mini_kernel(machine="x86_64"):
    require("pahole", "llvm-objcopy", "llvm-nm")
    base, module_base, machine_flags = _LAYOUTS[machine]
    build = functools.partial(compile_native, base=_SOURCES, machine=machine)
    link = f"-Wl,--build-id,--defsym=KERNEL_BASE={base:#x},-T,{_SOURCES / 'vmlinux.lds'}"
    vmlinux = build(["fs.c", "sched.c"], *_FLAGS, *machine_flags, "-nostdlib", "-static", link)
    module = build("widget.c", *_FLAGS, *machine_flags, "-c")

    def files(folder):
        names = ("vmlinux", f"{MODULE}.ko", "vmlinux.btf", f"{MODULE}.btf", "kallsyms")
        return MiniKernel(machine, *(folder / name for name in names))

    def capture(folder):
        mini = files(folder)
        output("pahole", f"--btf_encode_detached={mini.btf}", vmlinux)
        output(
            "pahole", f"--btf_base={mini.btf}", f"--btf_encode_detached={mini.module_btf}", module
        )
        output("llvm-objcopy", f"--add-section=.BTF={mini.btf}", vmlinux, mini.vmlinux)
        shutil.copy(module, mini.module)
        lines = [*_symbols(vmlinux, SLIDE, ""), *_symbols(module, module_base, f"\t[{MODULE}]")]
        mini.kallsyms.write_text("".join(lines))

    return files(once(f"built/mini-{vmlinux.parent.name}-{module.parent.name}", capture))


def _symbols(elf, shift, suffix):
    for line in output("llvm-nm", "--numeric-sort", "--defined-only", elf).splitlines():
        address, letter, name = line.split()
        if letter not in "aAN":
            yield f"{int(address, 16) + shift:016x} {letter} {name}{suffix}\n"
