"""Real programs that the kernel rejects, and what bpfload then tells their author."""

import re
from pathlib import Path

import pytest

import bpfload
from bpfload.asm.builder import R0, R1, U64, Listing
from bpfload.errors import VerifierError
from bpfload.formats.abi.bpf import ProgType
from bpfload.kernel.runtime.loader import Loader
from bpfload.planner.diagnose.verifier import explain_rejection
from bpfload.planner.program import finish, prepend

pytestmark = [pytest.mark.root, pytest.mark.also_guest]

SOURCE = Path(__file__).with_name("rejected.bpf.c").read_text().splitlines()

# What the message must say of each program, beyond its file, line and source text.
EXPECTED = {
    "unchecked_lookup": ["may be NULL", "map 'counts'", "if (!pointer)"],
    "unchecked_reserve": ["may be NULL", "map 'events'"],
    "unchecked_argument": ["may be NULL", "map 'pairs'"],
    "unchecked_context": ["may be NULL", "local variable"],
    "direct_read": ["used as a pointer", "BPF_CORE_READ"],
    "past_value": ["outside map 'counts'", "8 bytes at offset 16"],
    "unbounded_index": ["variable 'table'", "no known limit"],
    "negative_index": ["variable 'table'", "may be negative"],
    "unbounded_size": ["size given to bpf_probe_read_user"],
    "past_stack": ["local variable", "64 bytes"],
    "past_record": ["outside map 'events'"],
    "leaked_record": ["map 'events'", "bpf_ringbuf_discard"],
    "endless_loop": ["never end", "bpf_loop"],
    "past_context": ["kprobe program's context", "offset 800"],
    "wrong_helper": ["bpf_xdp_adjust_head cannot be called", "socket_filter"],
    "number_for_pointer": ["argument 2 of bpf_map_delete_elem"],
    "wrong_map": ["bpf_ringbuf_output cannot work on map 'counts'"],
    "constant_written": ["variable 'setting'", "--set"],
    "unchecked_packet": ["data_end"],
    "wrong_verdict": ["returns a value that its hook does not allow"],
    "extra_parameter": ["nothing has set", "BPF_PROG"],
    "misaligned": ["not aligned"],
    "lock_kept": ["bpf_spin_unlock"],
    "missing_member": ["no_such_member"],
    "recursion": ["recursion"],
}


@pytest.fixture(scope="module")
def plan(compile_bpf):
    return bpfload.plan(compile_bpf("rejected.bpf.c"), system_wide=True)


@pytest.fixture(scope="module")
def loader(plan):
    with Loader(plan) as loader:
        yield loader


def rejection(loader, name, plan):
    with pytest.raises(VerifierError) as caught:
        loader.load(next(program for program in plan.programs if program.name == name))
    return caught.value


@pytest.mark.parametrize("name", EXPECTED)
def test_says_where_why_and_what_to_try(loader, plan, name):
    error = rejection(loader, name, plan)
    message = str(error)
    assert [text for text in EXPECTED[name] if text not in message] == [], message
    assert error.cause and error.remedy and error.log and error.errno
    if name != "recursion":  # some kernels name no instruction for it
        [(number, line)] = [p for p in enumerate(SOURCE, 1) if p[1].endswith(f"// {name}")]
        assert f"rejected.bpf.c:{number}: {line.strip()}" in message


@pytest.mark.guest("6.1")
@pytest.mark.parametrize(
    ("name", "text"),
    [("deep_stack", "832 bytes"), ("pointer_arithmetic", "not allowed on a pointer")],
)
def test_what_newer_kernels_allow(loader, plan, name, text):
    assert text in str(rejection(loader, name, plan))


def test_licence(compile_bpf):
    source = """
        #include "vmlinux.h"
        #include <bpf/bpf_helpers.h>
        SEC("raw_tp/sys_enter") int f(void *ctx) { return bpf_get_current_task() > 0; }
    """
    with pytest.raises(VerifierError, match=r"bpf_get_current_task needs a GPL-compatible"):
        bpfload.load(compile_bpf(source))


def test_generated_code_gives_its_reason(loader):
    front, body = Listing("prologue"), Listing()
    front.load(U64, R0, R1[4000], why="start from the moon")
    body.exit()
    with pytest.raises(VerifierError, match=re.compile("prologue generated.*the moon", re.DOTALL)):
        loader.load(finish("f", [prepend(body.function("f"), front)], ProgType.KPROBE))


@pytest.mark.parametrize(
    ("log", "text"),
    [("", "bpfload doctor"), ("99999: (95) exit\nnew \033[2J complaint", "new \\x1b[2J complaint")],
)
def test_logs_that_fit_no_rule(plan, log, text):
    assert text in str(explain_rejection(plan.programs[0], plan, log, 1))
