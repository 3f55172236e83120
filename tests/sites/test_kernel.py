"""Probes in the kernel and its modules, from DWARF and from BTF alone."""

import os

import pytest

import bpfload
from bpfload.asm.builder import R0
from bpfload.errors import BpfError, ResolveError
from bpfload.formats.abi.arch import X86_64
from bpfload.formats.btf.table import Btf
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.kallsyms import Kallsyms
from bpfload.kernel.host.target import live_target
from bpfload.planner.prologue import prologue
from bpfload.target import Target
from bpfload.testing import run_listing
from support import kernel
from support.mini_kernel import SLIDE
from tests.sites.helpers import build, locations, observe, resolution, sites

NO_DWARF = {"debug_files": {}}
FILE, INODE = 0xFFFF_8880_0000_1000, 0xFFFF_8880_0000_2000


def received(site, arch, arguments, memory):
    """err and the three values, from the prologue as the interpreter runs it."""
    registers = bytearray(arch.pt_regs_size)
    for name, value in zip(arch.arguments, arguments, strict=False):
        registers[arch.pt_regs[name] : arch.pt_regs[name] + 8] = value.to_bytes(8, "little")
    code = prologue(site, arch)
    code.mov(R0, 0)
    code.exit()
    return [v - (v >> 63 << 64) for v in run_listing(code, bytes(registers), memory=memory)[2:6]]


@pytest.mark.parametrize("changes", [{}, NO_DWARF], ids=["dwarf", "btf"])
def test_entry(mini_kernel, changes):
    target = mini_kernel.target(**changes)
    (site,) = sites(None, "null_lseek file->f_inode->i_size offset orig", target, attaching=True)
    assert (site.symbol, site.symbol_offset, site.kernel_address) == ("null_lseek", 0, 0)
    memory = {FILE + 8: INODE.to_bytes(8, "little"), INODE + 16: (77).to_bytes(8, "little")}
    arguments = [FILE, (1 << 64) - 7, 0xDEAD_FFFF_FFFE]
    assert received(site, target.arch, arguments, memory) == [0, 77, -7, -2]
    assert received(site, target.arch, arguments, {}) == [1, 0, -7, -2]


@pytest.mark.parametrize("changes", [{}, NO_DWARF], ids=["dwarf", "btf"])
def test_return_module_and_global(mini_kernel, changes):
    target = mini_kernel.target(**changes)
    first, result = target.arch.arguments[0], target.arch.result
    for prefix in ("module=widget;", ""):
        (site,) = sites(None, prefix + "widget_level widget->level", target, attaching=True)
        assert (site.module, site.fetches[0].location) == ("widget", f"*(s16 *)(%{first} + 8)")
    jiffies = target.kallsyms().named("jiffies")[0].address
    wanted = [[f"(s32)%{result}"]], [[f"*(u64 *){jiffies:#x}"]]
    assert locations(None, "module=widget;widget_ioctl%return $retval", target) == wanted[0]
    assert locations(None, "vfs_read%return @jiffies:x64", target) == wanted[1]


def test_a_global_is_found_from_the_probes_own_address_without_kallsyms(mini_kernel):
    target = mini_kernel.target(kallsyms=None)
    (site,) = sites(None, "do_exit init_task.pid", target)
    task = mini_kernel.target().kallsyms().named("init_task")[0].address
    arch = target.arch._replace(arguments=(target.arch.instruction_pointer,))
    memory = {task + 28: (42).to_bytes(4, "little")}
    assert received(site, arch, [site.address + SLIDE + 1], memory)[:2] == [0, 42]


@pytest.mark.parametrize("changes", [{}, NO_DWARF], ids=["dwarf", "btf"])
def test_a_duplicated_name_is_attached_by_address(mini_kernel, changes):
    target = mini_kernel.target(**changes)
    running = {symbol.address for symbol in target.kallsyms().named("cleanup")}
    assert len(running) == 2
    assert {site.kernel_address for site in sites(None, "cleanup", target)} == running


def test_dwarf_tells_namesakes_apart_and_btf_does_not_guess(mini_kernel):
    (site,) = sites(None, "cleanup@sched.c type", mini_kernel.target())
    assert site.fetches[0].type.enumerators[4] == "PIDTYPE_PID"
    found = sites(None, "cleanup $params", mini_kernel.target(**NO_DWARF))
    reasons = {fetch.reason for site in found for fetch in site.fetches}
    assert reasons == {"several functions have that name, and BTF does not tell them apart"}


def test_btf_does_not_guess_at_a_clone_or_an_offset(mini_kernel):
    symbols = mini_kernel.kallsyms.read_bytes().replace(b" vfs_read\n", b" vfs_read.isra.0\n")
    target = mini_kernel.target(kallsyms=Kallsyms(symbols + b"1 t vfs_read.cold\n"), **NO_DWARF)
    assert [site.symbol for site in sites(None, "vfs_read", target)] == ["vfs_read.isra.0"]
    for definition in ("vfs_read count", "vfs_write+4 count", "vfs_write:1", "advance"):
        with pytest.raises(ResolveError, match=r"DWARF|inlined everywhere"):
            sites(None, definition, target)


def test_a_global_without_a_type_is_withheld(mini_kernel):
    symbols = Kallsyms(mini_kernel.kallsyms.read_bytes() + b"ffffffff83000000 d untyped\n")
    target = mini_kernel.target(kallsyms=symbols, **NO_DWARF)
    assert "8 bytes are read" in resolution(None, "vfs_read @untyped", target).warnings[0]
    assert locations(None, "vfs_read @untyped", target) == [[None]]
    assert not resolution(None, "vfs_read @untyped:u32", target).warnings


def test_inlined_copies(mini_kernel):
    found = sites(None, "advance file->f_pos", mini_kernel.target())
    assert [(s.symbol, s.caller) for s in found] == [("vfs_read",) * 2, ("vfs_write",) * 2]


def test_debug_info_of_another_build_is_read_but_not_attached_with(mini_kernel):
    target = mini_kernel.target()
    target.build_id = lambda module=None: b"another"
    with pytest.raises(ResolveError, match="not the debug info of the running kernel"):
        sites(None, "vfs_read", target, attaching=True)
    assert "not the debug info" in resolution(None, "vfs_read count", target).warnings[0]
    with pytest.warns(bpfload.BpfWarning, match="not the debug info"):
        assert bpfload.find_sites("vfs_read", target)[0].entry_probe is None
    assert bpfload.find_sites("vfs_read", mini_kernel.target())[0].entry_probe


def test_btf_agrees_with_dwarf_on_a_real_kernel():
    elf = ElfFile.open(kernel("6.1").vmlinux)
    by_btf = Target(X86_64, btf=Btf(elf.contents(elf.section(".BTF"))))
    by_dwarf = Target(X86_64, debug_files={None: elf.path})
    # Among these are parameters on the stack, and structs by value.
    for name in ("do_mmap", "tcp_setsockopt", "from_kuid", "ip_append_data", "xfrm_state_find"):
        definition = f"inlines=no;{name} $params"
        assert locations(None, definition, by_btf) == locations(None, definition, by_dwarf)


SEEKER = """
    #include <fcntl.h>
    #include <unistd.h>
    int main(void) { lseek(open("/dev/null", O_WRONLY | O_NOCTTY), -7, SEEK_END); }"""


@pytest.mark.guest("6.1", "6.12", "arm64")
@pytest.mark.parametrize("has_dwarf", [True, False])
def test_live(has_dwarf):
    target = live_target()
    if not has_dwarf:
        target.debug_file = lambda module=None: None
    wanted = {
        "null_lseek file->f_inode->i_rdev offset orig": [[1 << 20 | 3, -7, os.SEEK_END]],
        "null_lseek%return $retval": [[0]],
    }
    if has_dwarf:
        wanted["null_lseek init_task.pid init_task.comm:string"] = [[0, "swapper/0"]]
    opens = "do_sys_openat2 dfd how->flags filename:ustring either=filename:string"
    seen = observe(None, [*wanted, opens], [build(SEEKER, "gcc -static")], target)
    dfd, flags, *names = seen.pop(opens)[-1]
    assert (dfd, flags & 0o777, names) == (-100, os.O_WRONLY | os.O_NOCTTY, ["/dev/null"] * 2)
    assert seen == wanted


@pytest.mark.guest("6.12", "arm64")
@pytest.mark.parametrize("has_dwarf", [True, False])
def test_a_per_cpu_variable_is_that_of_the_running_cpu(has_dwarf):
    target = live_target()
    if not has_dwarf:
        target.debug_file = lambda module=None: None
    program = build(
        """#define _GNU_SOURCE
        #include <fcntl.h>
        #include <sched.h>
        #include <unistd.h>
        int main(void) {
            for (long cpu = 0, mask = 1; cpu < 2; cpu++, mask *= 2)
                if (sched_setaffinity(0, 8, (void *)&mask) || lseek(open("/dev/null", 0), cpu, 0))
                    return 1;
        }""",
        "gcc -static",
        name="wanderer",
    )
    definition = "null_lseek offset @runqueues.cpu @runqueues.curr->comm:string"
    seen = observe(None, [definition], [program], target)[definition]
    assert sorted(seen) == [[0, 0, "wanderer"], [1, 1, "wanderer"]]


@pytest.mark.guest
def test_live_module():
    assert os.system("modprobe -r dummy; modprobe dummy numdummies=3") == 0
    definition = "module=dummy;dummy_setup dev dummy_netdev_ops.ndo_init numdummies"
    command = ["ip", "link", "add", "probed0", "type", "dummy"]
    ((_, function, count),) = observe(None, [definition], command)[definition]
    assert function == live_target().kallsyms().named("dummy_dev_init")[0].address
    assert count == 3


@pytest.mark.guest("6.12")
def test_a_refused_site_fails_all_or_only_itself(compile_bpf):
    obj = compile_bpf("""
        #include "vmlinux.h"
        #include <bpf/bpf_helpers.h>
        char LICENSE[] SEC("license") = "GPL";
        SEC("some=[ar]*_notifier_call_chain") int on_hit(void *ctx) { return 0; }""")
    target = live_target()
    target.debug_file = lambda module=None: None
    plan = bpfload.plan(obj, target)
    with bpfload.load(plan) as session, pytest.raises(BpfError, match="atomic_notifier_call_chain"):
        session.spawn(["true"])
    with bpfload.load(plan, partial=True) as session:
        session.spawn(["true"]).wait()
        assert {loaded.error is None for loaded in session.sites} == {True, False}


def test_functions_that_ftrace_does_not_list_are_left_out(mini_kernel):
    def probed(**config):
        target = mini_kernel.target(config={"CONFIG_DYNAMIC_FTRACE": "y"} | config)
        target.traceable_functions = lambda: ["vfs_write"]
        found = resolution(None, "advance", target, attaching=True)
        return [site.symbol for site in found.sites], len(found.warnings)

    assert probed() == (["vfs_write"], 1)
    assert probed(CONFIG_KPROBE_EVENTS_ON_NOTRACE="y") == (["vfs_read", "vfs_write"], 0)


@pytest.mark.slow
@pytest.mark.guest("6.1")
def test_a_glob_leaves_out_what_ftrace_cannot_hook():
    target = live_target()
    target.debug_file = lambda module=None: None
    glob, closed = "vfs_set_acl_prepare*", "vfs_set_acl_prepare_kuid"
    assert closed in resolution(None, glob, target, attaching=True).warnings[0]
    assert observe(None, [glob], ["true"], target) == {glob: []}
    with pytest.raises(BpfError, match="forbids"):  # the kernel agrees
        observe(None, [closed], ["true"], target)
    # These are names of one function, which ftrace lists once.
    assert not resolution(None, "__*_sys_getp[ip]*d", target, attaching=True).warnings
