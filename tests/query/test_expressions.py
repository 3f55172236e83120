"""What only a real program and kernel can show of expressions: types, the task, scratch memory."""

import os

import pytest

import bpfload

pytestmark = pytest.mark.root

PROGRAM = r"""
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
struct header { short kind; int length; char name[8]; };
typedef long weight_t;
typedef struct { weight_t weight; struct header inner; } parcel_t;
struct big { long words[64]; };
__attribute__((noipa)) void take(void *buffer, int index, parcel_t *unused) {}
__attribute__((noipa)) void weigh(struct big *big) {}
static void *work(void *number)
{
    struct big big;
    for (int i = 0; i < 64; i++)
        big.words[i] = (long)number;
    for (int i = 0; i < 2000; i++)
        weigh(&big);
    return NULL;
}
int main(int argc, char **argv)
{
    parcel_t parcel = {-5, {3, 1200, "alice"}};
    pthread_t threads[4];
    take(&parcel.inner, 1, NULL);
    take(&parcel.inner, 8, NULL);
    for (long n = 0; n < 4 && argc > 1; n++)
        pthread_create(threads + n, NULL, work, (void *)n);
    for (int n = 0; n < 4 && argc > 1; n++)
        pthread_join(threads[n], NULL);
}
"""
RECEIVER = r"""
#define SEC(name) __attribute__((section(name), used))
char LICENSE[] SEC("license") = "GPL";
long kilobytes, weights, missing;
SEC("exec=PROGRAM;e=take (((struct header *)buffer)->length / 600) "
    "container_of(buffer, parcel_t, inner)->weight ((struct header *)buffer)->name[index]")
int receive(void *ctx, int err, int half, long weight, char letter)
{
    kilobytes += half, weights += weight, missing += err == 2 && !letter;
    return 0;
}
"""


@pytest.fixture(scope="module")
def program(compile_native):
    return compile_native(PROGRAM, "-pthread")


def hits_of(program, definition, **options):
    with bpfload.probe(definition, binary=program, **options) as query:
        query.spawn([program])
        return [hit.args for hit in query]


@pytest.mark.also_guest("6.12")
def test_casts_indexes_and_raw_offsets(program):
    first, second = hits_of(
        program,
        "take ((struct header *)buffer)->length letter=((header *)buffer)->name[index] "
        "container_of(buffer, parcel_t, inner)->weight kind=+0(buffer):s16 text=+8(buffer):string "
        "size=sizeof(parcel_t) at=offsetof(parcel_t, inner.name[2]) "
        'side=(index > 1 ? "far" : "near")',
    )
    common = {"length": 1200, "weight": -5, "kind": 3, "text": "alice", "size": 24, "at": 18}
    assert first == common | {"letter": ord("l"), "side": "near"}
    assert second == common | {"letter": None, "side": "far"}


def test_casts_and_choices_as_c_programmers_write_them(program):
    header = "((struct header *)buffer)"
    first, second = hits_of(
        program,
        "take a=*(char (*)[2])(buffer + 8) b=((short (*)[2])buffer)[1][0] "
        f'c=(index > 1 ? "far" : {header}->name) d=(unused ?: (parcel_t *)8) '
        "e=(weight_t)-index f='\\101' *(int *)(buffer + 4) "
        f"g=(&{header}->name[1] - (char *)buffer) h=&*{header}->name",
    )
    assert first.pop("h") == second.pop("h") > 4096  # an address, though it is that of a char
    common = {"a": "al", "b": 1200, "d": 8, "f": 65, "g": 9, "((int *)(buffer + 4))[0]": 1200}
    assert first == common | {"c": "alice", "e": -1}
    assert second == common | {"c": "far", "e": -8}


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("take if index = 1", "try: =="),
        ("take strlen(buffer)", "no call but of sizeof"),
        ("take (double)index", "no floating point"),
        ("take (header)*buffer", "header is a type"),
        ("take ((struct task_strukt *)$task)->pid", "try: task_struct"),
        ('take "\\q"', "unknown escape"),
    ],
)
def test_what_cannot_be_compiled_says_why_and_where(program, definition, message):
    with pytest.raises(bpfload.BpfError) as caught:
        bpfload.probe(definition, binary=program)
    assert message in str(caught.value)
    assert "^" in caught.value.excerpt


def test_the_task_is_the_kernels_in_a_program_too(program):
    definition = "take $task->real_parent->comm own=((struct task_struct *)$task)->comm $uid"
    with open("/proc/thread-self/comm") as ours:
        parent = ours.read().strip()
    expected = {"comm": parent, "own": program.name[:15], "uid": os.getuid()}
    assert hits_of(program, definition) == [expected] * 2


def test_a_type_that_only_the_kernel_has_is_pointed_out(program):
    with pytest.warns(bpfload.BpfWarning, match="no struct __kernel_timespec, so the kernel's"):
        hits = hits_of(program, "take ((struct __kernel_timespec *)(buffer - 8))->tv_sec")
    assert hits == [{"tv_sec": -5}] * 2


def test_two_types_of_one_name_are_told_apart(compile_native, tmp_path, cli):
    (other := tmp_path / "other.c").write_text("struct t { long a, b; } one; void bare(void *p) {}")
    (third := tmp_path / "third.c").write_text("void neither(void *p) {}")
    source = "struct t { char a; } two; void own(void *p) {} int main(void) {}"
    program = compile_native(source, other, third, "-O0")
    rows = cli(
        "sites", "--json", "-x", program, "own sizeof(struct t)", "bare sizeof(struct t)"
    ).rows()
    assert [row["args"][0]["location"] for row in rows] == ["1", "16"]
    assert "ambiguous" in cli("sites", "-x", program, "neither sizeof(struct t)", status=1).stderr


def test_a_section_name_takes_expressions(program, compile_bpf):
    with bpfload.load(compile_bpf(RECEIVER.replace("PROGRAM", str(program)))) as session:
        session.spawn([program]).wait()
        assert dict(session.variables) == {"kilobytes": 4, "weights": -10, "missing": 1}


@pytest.mark.also_guest
def test_threads_never_share_the_scratch_memory_of_a_large_key(program):
    with bpfload.probe("weigh", binary=program, by="*big") as query:
        query.spawn([program, "threads"]).wait()
        counts = {tuple(row.key["*big"]["words"]): row.count for row in query.counts()}
    assert counts == {(n,) * 64: 2000 for n in range(4)}
