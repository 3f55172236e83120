"""A string on a page that the program never touched is still read; what cannot be is counted."""

import os
from contextlib import ExitStack

import pytest

pytestmark = pytest.mark.root

PROGRAM = r"""
#include <stdio.h>
struct item { long id; };
static const char far[1 << 20] __attribute__((aligned(4096))) = {[700000] = 'y', 'e', 's'};
__attribute__((noipa)) void say(const char *text) {}
__attribute__((noipa)) void look(struct item *item, int n) {}
int main(void)
{
	say(far + 700000);
	for (int n = 0; n < 4; n++) {
		look(&(struct item){1}, n);
		look(NULL, n);
	}
}
"""
OBJECT = r"""
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
struct args { char text[8]; };
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __uint(key_size, 4); __uint(value_size, 4); }
	out SEC(".maps");
SEC("args=struct;exec=PROGRAM;said=say text:string") int said(void *ctx, int err, struct args *a)
{
	int is_yes = a->text[0] == 'y';

	if (is_yes && SEND)
		bpf_perf_event_output(ctx, &out, BPF_F_CURRENT_CPU, a, sizeof(*a));
	return is_yes;
}
char LICENSE[] SEC("license") = "GPL";
"""
SAY = ["say text", "--if", 'text == "yes"', "--json"]


@pytest.fixture
def program(compile_native):
    return compile_native(PROGRAM)


@pytest.mark.also_guest("6.1")
def test_with_a_stack_by_frame_pointers(cli, program):
    result = cli("probe", "-x", program, *SAY, "--stack", "--stack-size", 0, "--", program)
    (hit,) = result.rows()
    assert (hit["args"], hit["stack"][0]["symbol"]) == ({"text": "yes"}, "say")


@pytest.mark.guest("6.1")
def test_in_a_cgroup(cli, program):
    group = "/sys/fs/cgroup/untouched"
    script = 'for g in "$1/below" "$1-other" "$1"; do echo $$ > "$g/cgroup.procs"; "$0"; done'
    with ExitStack() as stack:
        for folder in (group, f"{group}/below", f"{group}-other"):
            os.mkdir(folder)
            stack.callback(os.rmdir, folder)
        command = ["sh", "-c", script, program, group]
        result = cli("probe", "-x", program, *SAY, "--cgroup", group, "--", *command)
    assert [row["args"] for row in result.rows("hit")] == [{"text": "yes"}] * 2
    # The shell may fork before the keeper has heard of its move, and that is told.
    assert {row.get("reason") for row in result.rows() if row["kind"] != "hit"} <= {"unarmed"}


@pytest.mark.also_guest("6.12")
def test_when_recording(cli, compile_bpf, program, tmp_path):
    source = compile_bpf(OBJECT.replace("PROGRAM", str(program)), "-DSEND=0")
    cli("record", "-N", "-e", source, "--", program, cwd=tmp_path)
    rows = cli("report", "--json", cwd=tmp_path).rows("sample")
    assert [row["args"] for row in rows] == [{"text": "yes"}]


def test_beside_a_perf_buffer(cli, compile_bpf, program):
    source = compile_bpf(OBJECT.replace("PROGRAM", str(program)), "-DSEND=1")
    rows = cli("run", "--json", "--events", "out=struct args", source, "--", program).rows("event")
    assert [row["value"] for row in rows] == [{"text": "yes"}]


@pytest.mark.parametrize(
    ("condition", "hits", "untested"),
    [
        ("item->id == 1", 4, 4),
        ("!(item->id == 1)", 0, 4),
        ("item->id == 1 && n < 1", 1, 1),
        ("n < 1 && item->id", 1, 1),
        ("item->id == 2 || n < 1", 2, 3),
        ("!item || item->id == 1", 8, 0),
        ("(item->id == 1 || n == 0) && (item->id == 2 || n < 3)", 4, 3),
        ('item:string ~ "*x*y"', 0, 4),
    ],
)
def test_hits_that_cannot_be_tested_are_counted(cli, program, condition, hits, untested):
    result = cli("probe", "-x", program, "look", "--if", condition, "--json", "--", program)
    gaps = [(row["reason"], row["count"]) for row in result.rows("gap")]
    assert (len(result.rows("hit")), gaps) == (hits, [("untested", untested)] if untested else [])
    assert (f"{untested} hit" in result.stderr) == bool(untested)


def test_a_count_says_what_could_not_be_tested(cli, program):
    arguments = ["look", "--if", "item->id", "--count-by", "$probe", "--", program]
    assert "[4 hits could not be tested]" in cli("probe", "-x", program, *arguments).stdout
