import re
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import pytest

import bpfload
from bpfload.perfdata.records import BpfEvent, Ksymbol, Mmap
from support.cli import BPFLOAD
from tests.record.helpers import names, observations, perf, perf_script, records, wait_until

pytestmark = pytest.mark.root

HEADERS = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
char LICENSE[] SEC("license") = "GPL";
"""
TWO_FUNCTIONS = """
static __noinline int helper_with_a_long_name(int n) { return bpf_get_prandom_u32() + n; }
SEC("raw_tp/sys_enter") int loaded_before_recording(void *ctx)
{ return helper_with_a_long_name(1); }
"""
# A trampoline has a few instructions, in which no sample need fall. But it calls this program,
# which takes most of the time, and so it is in most stacks.
FENTRY = """
SEC("fentry/__task_pid_nr_ns") int on_getppid(void *ctx)
{
    for (int i = 0; i < 2000; i++)
        bpf_get_prandom_u32();
    return 0;
}
"""
# An emulated CPU's clock runs on while the host is busy with others, and its ticks are then missed.
# So time alone does not show that the work was done.
GETPPID = """
#include <time.h>
#include <unistd.h>
int main(void)
{
    for (int round = 0; round < 100 || clock() < CLOCKS_PER_SEC; round++)
        for (int i = 0; i < 20; i++)
            getppid();
}
"""


def in_kallsyms(pattern):
    found = re.findall(rf"\n(\w+) . ({pattern})\t\[bpf\]", Path("/proc/kallsyms").read_text())
    return {(int(address, 16), name) for address, name in found}


def test_loaded_programs_are_named_as_kallsyms_names_them(cli, compile_bpf):
    with bpfload.load(compile_bpf(HEADERS + TWO_FUNCTIONS)) as session:
        expected = in_kallsyms(r"bpf_prog_\w+_(?:helper_with_a_long_name|loaded_before_recording)")
        cli("record", "--", "true")
        tag = session.programs["loaded_before_recording"].tag
    assert len(expected) == 2
    assert expected <= {
        (symbol.address, symbol.name) for symbol in records(Ksymbol) if symbol.length
    }
    assert tag in [event.tag.hex() for event in records(BpfEvent)]
    assert b"_helper_with_a_long_name" in perf("report", "-D")


def test_programs_that_are_loaded_later_are_recorded(cli, compile_bpf):
    # Under another name, as the test above may run at the same time.
    source = HEADERS + TWO_FUNCTIONS.replace("before", "while").replace("helper", "callee")
    cli("record", "--", *BPFLOAD, "check", compile_bpf(source))
    live = [s for s in records(Ksymbol) if s.name.endswith("_loaded_while_recording") and s.time_ns]
    assert live and not live[0].removed


def test_images_in_a_given_kallsyms_do_not_overlap(cli):
    # No program that is really loaded can lie at these addresses, and cut an image short.
    Path("symbols").write_bytes(
        b"ffffffff90000040 t bpf_trampoline_6442450945\t[bpf]\r\n"
        b"ffffffff90000000 t bpf_trampoline_77\t[bpf]\r\n"
        b"ffffffff900000c0 t bpf_prog_0123456789abcdef_x\t[bpf]\r\n"
        b"ffffffff90008010 t bpf_dispatcher_xdp\t[bpf]\r\n"
        b"ffffffff81000000 T bpf_dispatcher_xdp_func\r\n"
        b"ffffffff81000100 t bpf_trampoline_update\r\n"
    )
    cli("record", "--kallsyms", "symbols", "--", "true")
    images = [(s.name, s.length) for s in records(Ksymbol) if not s.name.startswith("bpf_prog")]
    assert images[:2] == [("bpf_trampoline_77", 0x40), ("bpf_trampoline_6442450945", 0x80)]
    assert images[2:] == [("bpf_dispatcher_xdp", 4096)]


@pytest.mark.guest
@pytest.mark.filterwarnings("ignore:the kernel skipped")  # taking a sample calls that function too
@pytest.mark.slow_on("6.12")
def test_samples_in_an_earlier_trampoline_have_its_name(cli, compile_bpf, compile_native):
    with bpfload.load(compile_bpf(HEADERS + FENTRY), system_wide=True) as session:
        session.attach()
        [(_, trampoline)] = in_kallsyms(r"bpf_trampoline_\w+")
        program = compile_native(GETPPID, "-static")
        cli("record", "-N", "-F", 200, "--call-graph", "fp", "--", program)
    ours = [trampoline in names(seen) for seen in observations()]
    # Left to itself, perf may take /proc/kcore, and then forgets the trampolines that have gone.
    [image] = (m for m in records(Mmap) if m.path.startswith("[kernel.kallsyms]"))
    Path("symbols").write_text(f"{image.address:x} T _text\n")
    theirs = perf_script("perf.data", "--kallsyms", "symbols")
    assert sum(ours) > len(ours) // 2
    assert ours == [trampoline in dict(sample[-1]) for sample in theirs]
    spans = sorted((s.address, s.address + s.length) for s in records(Ksymbol) if not s.time_ns)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))


def test_a_program_that_another_process_loads_is_named_from_then_on(compile_bpf):
    source = compile_bpf(
        HEADERS + TWO_FUNCTIONS.replace("before", "beside").replace("helper", "aid")
    )
    with subprocess.Popen([*BPFLOAD, "record", "--", "cat"], stdin=subprocess.PIPE) as recorder:
        wait_until(Path("perf.data").exists)
        before = time.monotonic_ns()
        with bpfload.load(source):
            after = time.monotonic_ns()
            recorder.communicate()
    [symbol] = (s for s in records(Ksymbol) if s.name.endswith("_loaded_beside_recording"))
    assert before <= symbol.time_ns <= after
