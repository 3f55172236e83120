"""Sections that Linux 6.12 lacks. What a kernel has must work, and the rest be refused by name."""

import os
import shutil
import subprocess

import pytest

import bpfload
from bpfload.formats.abi.arch import X86_64
from bpfload.formats.abi.bpf import AttachType
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.formats.elf.file import ElfFile
from bpfload.kernel.host.target import live_target
from bpfload.target import Target
from support import kernel


def needs(attach_type):
    listed = dict(live_target().hook_btf().first("bpf_attach_type", Kind.ENUM).enumerators)
    if f"BPF_{attach_type.name}" not in listed:
        pytest.skip(f"this kernel has no {attach_type.name}")
    assert listed[f"BPF_{attach_type.name}"] == attach_type


NEWER = (
    "uprobe.session", "fsession/vfs_read", "fentry.multi/vfs_*", "fexit.multi.s", "fsession.multi",
    "netfilter", "tp.s/syscalls/sys_enter_read", "raw_tp.s/sys_enter", "tp_btf.s/sys_enter",
)  # fmt: skip


@pytest.fixture(scope="module")
def newer(build):
    source = (f'SEC("?{s}") int p{n}(void *ctx) {{ return 0; }}' for n, s in enumerate(NEWER))
    return bpfload.read(build("".join(source)))


def test_linux_6_1_refuses_each_by_name(newer):
    elf = ElfFile.open(kernel("6.1").vmlinux)
    btf = Btf(elf.contents(elf.section(".BTF")))
    target = Target(X86_64, btf=btf, features={"sleepable_tracepoints": False})
    for number, section in enumerate(NEWER):
        name = section.partition("/")[0].removesuffix(".s")
        name = "sleepable tracepoint" if "tp" in name else name
        with pytest.raises(bpfload.UnsupportedError, match=f"this kernel has no {name} programs"):
            bpfload.plan(newer, target, only=f"p{number}")


def test_a_glob_gives_one_program_and_its_functions_ids(newer):
    needs(AttachType.TRACE_FENTRY_MULTI)
    plan = bpfload.plan(newer, attach={"p2": "vfs_[rw]*"})
    [program], btf = plan.programs, plan.target.hook_btf()
    assert (program.attach_type, program.attach_btf_id) == (AttachType.TRACE_FENTRY_MULTI, 0)
    assert program.insns[0].part == "guard"
    names = {btf[attachment.point.type_id].name for attachment in plan.attachments}
    assert {"vfs_read", "vfs_write"} <= names and "vfs_open" not in names
    with pytest.raises(bpfload.ResolveError, match="a trampoline can hook none"):
        bpfload.plan(newer, attach={"p2": "snprintf"})


@pytest.mark.root
def test_sleepable_tracepoints(build, counter, workload):
    if not live_target().has("sleepable_tracepoints"):
        pytest.skip("this kernel has no sleepable tracepoints")
    sections = "tp.s/syscalls/sys_enter_getppid", "raw_tp.s/sys_enter", "tp_btf.s/sys_enter"
    source = "int copied[3];" + "".join(
        f'SEC("{section}") int p{n}(void *ctx) {{ char byte;'
        " void *stack = (void *)bpf_get_current_task_btf()->mm->arg_start;"
        f" copied[{n}] += !bpf_copy_from_user(&byte, 1, stack); return 0; }}"
        for n, section in enumerate(sections)
    )
    with bpfload.load(build(source)) as session:
        session.spawn([workload, "call", "3"]).wait()
        first, second, third = session.variables["copied"]
        assert first == 3 < second == third
    for section in ("raw_tp.s/sched_process_exit", "tp.s/sched/sched_process_exit"):
        with (
            pytest.raises(bpfload.KernelError, match="only the tracepoints of system calls"),
            bpfload.load(counter(section)) as session,
        ):
            session.spawn([workload])


SESSION = """
extern bool bpf_session_is_return(void *ctx) __ksym __weak;
extern __u64 *bpf_session_cookie(void *ctx) __ksym __weak;
extern bool bpf_session_is_return___old(void) __ksym __weak;
extern __u64 *bpf_session_cookie___old(void) __ksym __weak;
#define EITHER(f) (f ? f(ctx) : f##___old())
long products;
SEC("uprobe.session") int both(struct pt_regs *ctx) {
    __u64 *argument = EITHER(bpf_session_cookie);
    if (EITHER(bpf_session_is_return))
        products += *argument * PT_REGS_RC(ctx);
    else
        *argument = PT_REGS_PARM1(ctx);
    return 0;
}"""
PLAIN = """
__attribute__((noipa)) long work(long n) { return n + 1; }
int main(void) { return work(2) + work(4) != 8; }"""


@pytest.mark.root
def test_a_uprobe_session_pairs_entries_with_returns(build, compile_native, workload, tmp_path):
    needs(AttachType.TRACE_UPROBE_SESSION)
    spec, plain = bpfload.read(build(SESSION)), shutil.copy(compile_native(PLAIN), tmp_path)
    with bpfload.load(spec, attach={"both": f"{plain}:wor*"}) as session:
        assert session.spawn([plain]).wait() == 0
        subprocess.run([plain], check=True)  # not traced
        assert session.variables["products"] == 2 * 3 + 4 * 5
    # It makes raw system calls, and so might have signal handlers.
    with pytest.raises(bpfload.ResolveError, match="crashes a program that unwinds"):
        bpfload.plan(spec, attach={"both": f"{workload}:work"})
    with bpfload.load(spec, attach={"both": f"force=yes;{workload}:work"}) as session:
        session.spawn([workload, "call", "3"]).wait()
        assert session.variables["products"] == 1 * 2 + 2 * 3


TRAMPOLINES = """
long entries, exits, sessions[2], many_sessions;
extern bool bpf_session_is_return(void *ctx) __ksym __weak;
SEC("fentry.multi/__*_sys_getpp[i]d") int enter(void *ctx) { entries++; return 0; }
SEC("fexit.multi") int leave(void *ctx) { exits++; return 0; }
SEC("fsession.multi/*_sys_getppid") int each(void *ctx) { many_sessions++; return 0; }
SEC("fsession/__do_sys_getppid") int both(void *ctx) {
    long index = bpf_session_is_return(ctx);
    barrier_var(index);
    sessions[index & 1]++;
    return 0;
}"""


@pytest.mark.root
@pytest.mark.guest("6.12")
def test_trampolines_run_or_are_refused(build, newer, workload):
    """Debian 12's kernels refuse them. The rest is for a guest with Linux 7.2."""
    path, attach = build(TRAMPOLINES), {"leave": "__do_sys_get[pu]*id"}
    if live_target().version() < 0x070000:
        with pytest.raises(bpfload.UnsupportedError, match=r"no fentry\.multi programs"):
            bpfload.load(path, attach=attach)
        assert all(result.skipped for result in bpfload.check(newer) if result.error)
        return
    with bpfload.load(path, attach=attach) as session:
        session.spawn([workload, "call", "3"]).wait()
        os.getppid()  # not traced
        assert len({s.link for s in session.sites if s.program.name == "leave"}) == 1
        assert dict(session.variables) == {
            "entries": 3, "exits": 3, "sessions": [3, 3], "many_sessions": 6
        }  # fmt: skip
