"""Code that has no unwind rules, or that does not lie where its file was mapped."""

import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from bpfload.formats.elf.file import ElfFile
from bpfload.stacks.binary import MappedFile
from support import require
from support.cli import BPFLOAD
from tests.record.helpers import (
    as_perf_script,
    assert_agree,
    names,
    observations,
    perf_record,
    perf_script,
    so_far,
    under,
    wait_until,
)
from tests.record.stripping import functions, run, without_section_headers

CALLER = """
void tiny(void), other(void);
void (*volatile taken)(void);
__attribute__((noipa)) void loop(void) { for (int i = 0; i < 30000000; i++) tiny(); }
int main(void) {
#ifdef TAKEN
    taken = tiny;
#endif
    other(); loop(); return 0;
}
"""
FILTERED = """
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>
struct sock_filter code[4000] = {
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 16),
    [1 ... 3998] = BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, 77),
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
int main(void) {
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4000, code})) return 1;
    while (clock() < CLOCKS_PER_SEC / 10) getppid();
}
"""


@pytest.fixture
def link(compile_native):
    def link(*flags, **options):
        source = "void tiny(void) {} void other(void) {}"
        library = compile_native(source, "-shared", "-fPIC", name="libtiny.so", **options)
        return compile_native(CALLER, library, "-rdynamic", *flags, **options)

    return link


@contextmanager
def running(*command):
    """A process that has printed a line, and so is ready."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.root
@pytest.mark.parametrize("how", ["lld", "lld -DTAKEN", "mold", "mold -DTAKEN", "lld bare"])
def test_samples_in_a_plt_have_their_callers(cli, link, how):
    linker, *flags = how.removesuffix(" bare").split()
    require(f"ld.{linker}")
    program = link(f"-fuse-ld={linker}", *flags)
    program = without_section_headers(program) if "bare" in how else program
    cli("record", "-g", "-F", 4000, "--", program)
    inside = under(observations(), "tiny@plt")
    assert inside and under(inside, "tiny@plt", "loop", "main") == inside


@pytest.mark.parametrize(
    "flags", ["-fuse-ld=lld", "-fuse-ld=lld -Wl,-z,force-ibt", "-fuse-ld=mold", "aarch64"]
)
def test_each_instruction_of_a_plt_has_the_depth_that_its_pushes_give(link, flags):
    is_arm = flags == "aarch64"
    program = link(machine=flags) if is_arm else link(*flags.split())
    objdump = "aarch64-linux-gnu-objdump" if is_arm else "objdump"
    listing = run(
        objdump, "-d", "--no-show-raw-insn", "-j.plt", "-j.plt.got", "-j.plt.sec", program
    )
    binary, depth, checked = MappedFile(ElfFile.open(program), ""), 0, 0
    # On x86-64 the return address counts too.
    for address, instruction in re.findall(r"^ +(\w+):\t(?:bnd )?(.*)", listing, re.MULTILINE):
        if instruction.startswith("push") and "rip" in instruction:
            depth = 8  # the table's head, by when the function's number is on the stack
        if not instruction.startswith(("nop", "int3", "xchg", "cs nop")):
            row = binary.unwind_row(binary.file.file_offset(int(address, 16)))
            assert row.cfa.offset == depth + 8 * (not is_arm), instruction
            checked += 1
        depth += 8 * instruction.startswith("push") + 16 * instruction.startswith("stp")
        depth *= not instruction.startswith(("jmp", "br"))
    assert checked >= 8


@pytest.mark.root
def test_a_static_program_without_section_headers_has_whole_stacks(cli, compile_native):
    whole = compile_native([CALLER, "void tiny(void) {} void other(void) {}"], "-static")
    cli("record", "-g", "--", without_section_headers(whole))
    spans = {name: range(start, start + size + 1) for name, start, size in functions(whole)}
    stacks = [[frame.address for frame in seen.stack] for seen in observations()]
    inside = [stack for stack in stacks if stack[0] in spans["loop"]]
    assert inside
    assert all(stack[1] in spans["main"] and stack[-1] in spans["_start"] for stack in inside)


@pytest.mark.root
@pytest.mark.parametrize("how", ["mremap", "fixed", "other"])
def test_moved_code_keeps_its_names(cli, compile_native, how):
    program = compile_native("moved.c")
    with running(program, how, "for ever") as process:
        recorder = subprocess.Popen([*BPFLOAD, "record", "-qg", "-p", str(process.pid)])
        try:
            wait_until(lambda: len(so_far()) > 20)
        finally:
            recorder.terminate()
            recorder.wait()
    leaves = [names(seen)[0] for seen in observations()]
    if how == "other":
        assert "hot" not in leaves and None in leaves
        return
    assert under(observations(), "hot", "main")
    cli("record", "-g", "--", program, how)
    assert under(observations(), "hot", "main")
    assert any(stack[0][0] == "hot" for *_, stack in perf_script())


@pytest.mark.root
@pytest.mark.parametrize("is_command", [False, True])
def test_generated_code_is_named_by_its_containers_own_map(compile_native, is_command):
    # The program is run from the current folder, which the new /tmp may hide.
    shutil.copy(compile_native("contained.c"), "contained")
    script = "mount -t tmpfs none /tmp && exec ./contained"
    container = ["unshare", "-mpf", "--kill-child", "sh", "-c", script]
    recorder = [*BPFLOAD, "record", "-q"]
    with running(*[*recorder, "--"] * is_command, *container) as process:
        if not is_command:
            recording = subprocess.Popen([*recorder, "-p", str(process.pid)])
        wait_until(lambda: sum(seen.stack[0].dso == "//anon" for seen in so_far()) > 10)
        process.stdin.close()
        assert process.wait() == 0 and (is_command or recording.wait() == 0)
    leaves = [seen.stack[0] for seen in observations()]
    assert "countdown" in {leaf.symbol for leaf in leaves}
    assert "//anon" not in {leaf.dso for leaf in leaves}


@pytest.mark.root
def test_kernel_code_of_which_no_record_tells_is_not_put_in_the_kernels_image(cli, compile_native):
    """A seccomp filter stands for any BPF program that another process has attached."""
    perf_record("-g", compile_native(FILTERED))
    ours, theirs = (
        as_perf_script(cli("report", "--json", "--no-inline").rows("sample")),
        perf_script(),
    )
    assert any(stack[0] == (None, "[unknown]") for *_, stack in theirs)
    assert_agree(ours, theirs)
