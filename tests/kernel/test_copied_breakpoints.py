"""A program that remaps its code copies our breakpoint, and we say why it died."""

import shutil
import signal

import pytest

import bpfload

pytestmark = pytest.mark.root
SOURCE = r"""
#define _GNU_SOURCE
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#define ALL PROT_READ | PROT_WRITE | PROT_EXEC
__attribute__((noipa, aligned(4096), section("moved"))) void first(void) {}
__attribute__((noipa, section("moved"))) void hot(void) {}
int main(int argc, char **argv)
{
    char *copy = memcpy(mmap(0, 4096, ALL, MAP_PRIVATE | MAP_ANON, -1, 0), first, 4096);
    if (!strcmp(argv[1], "mremap"))
        mremap(copy, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, first);
    if (!strcmp(argv[1], "copy back"))
        memcpy(mmap(first, 4096, ALL, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0), copy, 4096);
    hot();
    if (!strcmp(argv[1], "own breakpoint"))
        *copy = 0xcc, ((void (*)(void))copy)();
    raise(SIGTRAP);
}
"""


@pytest.fixture
def program(compile_native, tmp_path):
    return shutil.copy(compile_native(SOURCE, "-w", "-fno-toplevel-reorder"), tmp_path / "x")


@pytest.mark.also_guest
@pytest.mark.parametrize("how", ["mremap", "copy back"])
def test_the_cause_is_named_for_a_descendant(counter, program, how):
    with bpfload.load(counter("uprobe"), attach={"count": f"{program}:hot"}) as session:
        command = session.spawn(["sh", "-c", f"ulimit -c 0; {program} '{how}'; exit $?"])
        assert command.wait() == 128 + signal.SIGTRAP
        with pytest.warns(bpfload.BpfWarning, match="SIGTRAP.*copy of the breakpoint.*remaps"):
            session.detach()
        assert [gap.kind for gap in session.gaps] == ["copied_breakpoint"]


@pytest.mark.parametrize("how", ["own breakpoint", "raise"])
def test_a_programs_own_trap_is_not_blamed_on_us(counter, program, how):
    with bpfload.load(counter("uprobe"), attach={"count": f"{program}:hot"}) as session:
        command = session.spawn(["sh", "-c", f"ulimit -c 0; exec {program} '{how}'"])
        assert command.wait() == -signal.SIGTRAP
        session.detach()
        assert not session.gaps
