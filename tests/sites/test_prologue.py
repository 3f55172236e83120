"""What the user's own BPF function receives."""

import pytest

import bpfload
from bpfload.errors import BpfError
from tests.sites.helpers import build

PREAMBLE = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
char LICENSE[] SEC("license") = "GPL";
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 65536); } events SEC(".maps");
"""
REGISTERS = """
struct event { long err, a, b, c; } *keep;
SEC("exec=%s;hit=%s") int on_hit(void *ctx, int err, long a, long b, long c)
{
    struct event e = {err, a, b, c};
    bpf_ringbuf_output(&events, &e, sizeof(e), 0);
    return 0;
}
"""
STRUCT = """
struct args { %s };
struct event { long err; struct args args; } *keep;
SEC("args=struct;exec=%s;hit=%s") int on_hit(void *ctx, int err, struct args *a)
{
    volatile long scribble[8] = {-1, -1, -1, -1, -1, -1, -1, -1};
    struct event *e = bpf_ringbuf_reserve(&events, sizeof(*e), 0);
    if (e) {
        e->err = err + scribble[7] + 1;
        e->args = *a;
        bpf_ringbuf_submit(e, 0);
    }
    return 0;
}
"""


@pytest.fixture(scope="module")
def program():
    return build("inlined.c")


def events(obj, program):
    with bpfload.load(obj) as session:
        reader = session.events("events", type="struct event")
        session.spawn([program])
        return list(reader), session.sites, session.plan


@pytest.mark.root
@pytest.mark.also_guest("6.1", "arm64")
def test_three_inlined_sites_and_a_null_pointer(compile_bpf, program):
    obj = compile_bpf(PREAMBLE + REGISTERS % (program, "handle r->id delta"))
    seen, sites, _ = events(obj, program)
    assert [(e.err, e.a, e.b, e.c) for e in seen] == [
        (0, 101, -10, 0),
        (0, 102, -20, 0),
        (0, -103, -30, 0),
        (1, 0, -40, 0),
    ]
    assert [loaded.site.caller for loaded in sites] == ["first", "second", "third"]


@pytest.mark.root
def test_a_small_struct_arrives_as_its_bytes(compile_bpf, program):
    obj = compile_bpf(PREAMBLE + REGISTERS % (program, "first r->range n"))
    assert [(e.err, e.a, e.b) for e in events(obj, program)[0]] == [
        (0, 0xFFFF0001, -10),
        (1, 0, -40),
    ]


@pytest.mark.root
def test_an_argument_that_one_site_lacks_gives_err_2_there(compile_bpf, program):
    obj = compile_bpf(PREAMBLE + REGISTERS % (program, "[ft]*ir*[td] n unused"))
    with pytest.warns(bpfload.BpfWarning) as caught:
        seen, _, _ = events(obj, program)
    assert [(e.err, e.a, e.b) for e in seen] == [(2, -10, 0), (2, 0, 0), (2, -40, 0)]
    assert any("n is missing at 1 of 2 sites (third)" in str(w.message) for w in caught)


@pytest.mark.root
@pytest.mark.also_guest("6.1", "arm64")
def test_args_struct(compile_bpf, program):
    members = (
        "char path[9]; int id; long delta; struct { short a, b; } range; short b; u64 __missing;"
    )
    definition = "handle r->id delta r->path:string r->range r->range.b"
    seen, _, _ = events(compile_bpf(PREAMBLE + STRUCT % (members, program, definition)), program)
    rows = [
        (e.err, a.id, a.delta, a.path, a.range.a, a.b, a["__missing"])
        for e in seen
        for a in [e.args]
    ]
    assert rows == [
        (0, 101, -10, "/first", 1, -1, 0),
        (0, 102, -20, "/the sec", 2, -2, 0),
        (1, -103, -30, "", 3, -3, 0b100),
        (1, 0, -40, "", 0, 0, 0b11101),
    ]


@pytest.mark.parametrize(
    ("members", "arguments", "message"),
    [
        ("int idd;", "r->id", "no member 'id'.*idd"),
        ("short id;", "r->id", "cannot hold r->id.*wider member"),
        ("int id : 20;", "r->id", "bitfield"),
        ("long path;", "r->path:string", "char path"),
        ("char path[16];", "r->path", "r->path:string"),
        ("long range;", "r->range", "4 bytes"),
        ("int id, forgotten;", "r->id", "no argument fills member 'forgotten'"),
        ("int id, __missing;", "r->id", "__missing.*u64"),
        ("char path[480];", "r->path:string", "does not fit on the stack"),
    ],
)
def test_a_struct_that_does_not_suit_is_refused(compile_bpf, program, members, arguments, message):
    obj = compile_bpf(PREAMBLE + STRUCT % (members, program, f"handle {arguments}"))
    with pytest.raises(BpfError, match=f"(?s){message}"):
        bpfload.plan(obj)


@pytest.mark.parametrize("arguments", ["r r->id delta r->path", "r->path:string", "r[0]"])
def test_what_registers_cannot_carry_is_refused(compile_bpf, program, arguments):
    with pytest.raises(BpfError, match="args=struct"):
        bpfload.plan(compile_bpf(PREAMBLE + REGISTERS % (program, f"handle {arguments}")))


@pytest.mark.parametrize(
    ("arguments", "programs", "calls"), [("", 1, 0), ("delta", 3, 0), ("r->id", 2, 1)]
)
def test_code_is_only_what_the_arguments_need(compile_bpf, program, arguments, programs, calls):
    plan = bpfload.plan(compile_bpf(PREAMBLE + REGISTERS % (program, f"handle {arguments}")))
    generated = [insn for insn in plan.programs[0].insns if insn.part == "prologue"]
    assert len(plan.programs) == programs
    assert sum(insn.is_call for insn in generated) == calls
    assert all(insn.why for insn in generated)
    assert arguments or len(generated) == 4
