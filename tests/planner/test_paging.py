"""An argument on a page that the traced program has never touched."""

import pytest

import bpfload
from tests.planner.helpers import HEAD

pytestmark = [pytest.mark.root, pytest.mark.also_guest]

PROGRAM = """
#include <fcntl.h>
#include <sys/mman.h>
struct note { char pad[4090]; char text[4102]; int number; };
__attribute__((noipa)) void look(struct note *note) { asm volatile("" :: "r"(note)); }
int main(int argc, char **argv) {
    struct note *note = mmap(0, sizeof(*note), PROT_READ, MAP_PRIVATE, open(argv[1], O_RDONLY), 0);
    for (int page = 0; page < 3; page++)  /* so that no fault brings in its neighbours */
        madvise((char *)note + 4096 * page, 4096, page & 1 ? MADV_DONTDUMP : MADV_RANDOM);
    look(note);
    return 0;
}
"""
PROBE = """
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __uint(key_size, 4);
         __uint(value_size, 4); } output SEC(".maps");
struct args { char text[24]; int number; } seen;
int error = -1;
SEC("uprobe") int f(void *ctx, int err, struct args *a) {
    seen = *a; error = err;
    return EXTRA;
}
"""


@pytest.fixture
def workload(compile_native, tmp_path):
    contents = (bytes(4090) + b"across two pages\0junk").ljust(8192) + (77).to_bytes(4, "little")
    (tmp_path / "note").write_bytes(contents)
    return [compile_native(PROGRAM), tmp_path / "note"]


@pytest.mark.parametrize("extra", ["0", "bpf_perf_event_output(ctx, &output, 0, &err, 4)"])
def test_it_arrives_whether_or_not_the_program_can_sleep(compile_bpf, workload, extra):
    expected = (0, b"across two pages", 77)
    hook = f"args=struct;exec={workload[0]};e=look text=note->text:string note->number"
    path = compile_bpf(HEAD + PROBE.replace("EXTRA", extra))
    with bpfload.load(path, attach={"f": hook}) as session:
        session.spawn(workload).wait()
        seen = session.variables["seen"]
        assert (session.variables["error"], bytes(seen)[:24].rstrip(b"\0"), seen.number) == expected
