"""A definition's own `if`, in `probe`, in Python and in a section name."""

import pytest

import bpfload

pytestmark = pytest.mark.root

PROGRAM = r"""
#include <stddef.h>
#include <unistd.h>
struct job { int id; const char *name; };
__attribute__((noipa)) int run(struct job *job, int pass) { return 10 * pass; }
__attribute__((noipa)) void rest(int seconds) {}
int main(void)
{
    const char *names[] = {"a.so", "b;c:d", "e.so", "f.txt"};
    for (int i = 0; i < 4; i++) {
        run(&(struct job){i, names[i]}, i);
        rest(i);
        close(1000 + i);
    }
    run(NULL, 9);
}
"""
RECEIVER = r"""
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
char LICENSE[] SEC("license") = "GPL";
long libraries, others, results, closed;
struct args { char name[200]; int pass; };
struct {
    __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
    __uint(key_size, 4);
    __uint(value_size, 4);
} events SEC(".maps");

SEC("args=struct;exec=PROGRAM;a=run job->name:string pass if name ~ \"*.so\"")
int library(void *ctx, int err, struct args *a) { libraries += 100 + a->pass; return 0; }

/* With a perf buffer it cannot sleep, so a pager reads for its condition. */
SEC("exec=PROGRAM;b=run pass if pass < 9 && job->name ~ \"*;c:*\"")
int other(void *ctx, int err, int pass)
{
    others += 100 + pass;
    return bpf_perf_event_output(ctx, &events, BPF_F_CURRENT_CPU, &pass, 4) > 0;
}

SEC("exec=PROGRAM;c=run%return $retval if $retval > 20")
int result(void *ctx, int err, int value) { results += value; return 0; }

SEC("d=syscalls:sys_enter_close fd if fd > 1001 && pid > 0")
int closing(void *ctx, int err, int fd) { closed += fd; return 1; }
"""


@pytest.fixture(scope="module")
def program(compile_native):
    return compile_native(PROGRAM)


def test_each_definition_has_its_own_condition_and_all_have_the_common_one(program):
    definitions = "run n=pass job->name if job->id != 2 && n < 9", "rest seconds if(seconds&1)"
    with bpfload.probe(*definitions, binary=program) as query:
        query.spawn([program])
        found = [(hit.probe, *hit.args.values()) for hit in query]
    assert found == [
        ("run", 0, "a.so"), ("run", 1, "b;c:d"), ("rest", 1), ("run", 3, "f.txt"), ("rest", 3),
    ]  # fmt: skip

    definitions = "run n=pass if n > 0", "rest n=seconds if n != 1"
    with bpfload.probe(*definitions, binary=program, where="n < 3", by="$probe,n") as query:
        query.spawn([program]).wait()
        keys = sorted(tuple(row.key.values()) for row in query.counts())
    assert keys == [("rest", 0), ("rest", 2), ("run", 1), ("run", 2)]


def test_a_hit_that_cannot_be_tested_is_counted(program, cli):
    result = cli("probe", "--json", "-x", program, "run pass if job->id >= 3", "--", program)
    assert [row["args"] for row in result.rows("hit")] == [{"pass": 3}]
    assert [row["count"] for row in result.rows("gap")] == [1]


@pytest.mark.also_guest("6.1")
def test_the_function_of_a_section_runs_only_where_its_condition_holds(program, compile_bpf):
    with bpfload.load(compile_bpf(RECEIVER.replace("PROGRAM", str(program)))) as session:
        session.spawn([program]).wait()
        with pytest.warns(bpfload.BpfWarning, match="1 hit could not be tested"):
            session.detach()
        assert [(gap.kind, gap.count) for gap in session.gaps] == [("untested", 1)]
        expected = {"libraries": 202, "others": 101, "results": 120, "closed": 2005}
        assert dict(session.variables) == expected


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("run if", "expected a variable, a number or a string at its end"),
        ("run if pass job", "    run if pass job\n                ^"),
        (
            "run pass if job->nmae",
            "    run pass if job->nmae\n                ^^^^^^^^^\n  try: name",
        ),
        ("run if $retval", "$retval needs a return probe"),
    ],
)
def test_a_mistake_in_a_condition_is_pointed_at(program, definition, message):
    with pytest.raises(bpfload.BpfError) as caught, bpfload.probe(definition, binary=program) as q:
        q.spawn([program])
    assert message in str(caught.value)
