"""The prologues of the DWARF matrix give the same values in the interpreter as in the kernel.

At each hit the kernel sends what the prologue fetched, with the registers and the pages of the
stack and of the program. The interpreter then runs the same program on those.
"""

import os
import struct

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.planner.plan import Options
from bpfload.vm.launch import Launcher
from tests.sites import helpers

PAGE, PAGES = 4096, 12
HEAD = struct.Struct("ii256s168s")
COMMON = """
#include <linux/bpf.h>
#include <asm/ptrace.h>
#include <bpf/bpf_helpers.h>
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 23); } hits SEC(".maps");
struct hit {
    int program, err;
    char values[256];
    struct pt_regs registers;
    struct { long address; char data[4096]; } pages[12];
};
static __noinline int report(struct pt_regs *ctx, int program, int err, void *values, __u8 size)
{
    struct hit *hit = bpf_ringbuf_reserve(&hits, sizeof(*hit), 0);

    if (!hit)
        return 0;
    hit->program = program, hit->err = err;
    __builtin_memset(hit->values, 0, sizeof(hit->values));
    bpf_probe_read_kernel(hit->values, size, values);
    bpf_probe_read_kernel(&hit->registers, sizeof(*ctx), ctx);
    long stack = ctx->rsp & -4096, code = ctx->rip & -4096;
    for (int i = 0; i < 12; i++) {
        long address = i < 3 ? stack + 4096 * (i - 1) : code + 4096 * (i - 6);
        long failed = bpf_probe_read_user(hit->pages[i].data, 4096, (void *)address);

        hit->pages[i].address = failed ? 0 : address;
    }
    bpf_ringbuf_submit(hit, 0);
    return 0;
}
char LICENSE[] SEC("license") = "GPL";
"""


def program(number, binary, definition, fetches):
    section = f"exec={binary};p{number}={definition}"
    if len(fetches) <= 3 and all(fetch.type.is_scalar for fetch in fetches):
        return f"""SEC("{section}") int p{number}(void *ctx, int err, long a, long b, long c)
            {{ return report(ctx, {number}, err, (long[]){{ a, b, c }}, 24); }}"""
    members = "".join(
        f"long {f.name};" if f.type.is_scalar else f"char {f.name}[{f.type.size or 16}];"
        for f in fetches
    )
    return f"""struct a{number} {{ __u64 __missing; {members} }};
        SEC("args=struct;{section}") int p{number}(void *ctx, int err, struct a{number} *a)
        {{ return report(ctx, {number}, err, a, sizeof(*a)); }}"""


def replay(launcher, record):
    number, _, _, registers = HEAD.unpack_from(record)
    memory, ip = launcher.machine.memory, struct.unpack_from("Q", registers, 128)[0]
    pages = struct.iter_unpack(f"Q{PAGE}s", record[HEAD.size :][: PAGES * (8 + PAGE)])
    placed = [memory.place("", address, data) for address, data in pages if address]
    [planned] = [
        planned
        for site, planned in launcher.sites(f"p{number}")
        if site.is_return or site.address % PAGE == ip % PAGE
    ]
    launcher.start(planned, registers)
    for _ in launcher.machine.steps():
        pass
    for region in placed:
        memory.free(region)
    return launcher.machine.maps["hits"].queue.pop()


QUICK = ("gcc -O0 -gdwarf-5", "gcc -O2 -gdwarf-5", "clang -O2 -gdwarf-5")


@pytest.mark.root
@pytest.mark.filterwarnings("ignore::bpfload.BpfWarning")
@pytest.mark.parametrize(
    "how",
    [
        pytest.param(how, marks=[] if how in QUICK else pytest.mark.slow)
        for how in helpers.BUILDS
        if "-static" not in how  # its data lies beyond the pages that are sent
    ],
)
def test_the_interpreter_fetches_what_the_kernel_did(how, compile_bpf):
    binary, sources, counts = helpers.build("matrix.c", how), [], 0
    for definition, hits in helpers.expected(binary).items():
        point, *arguments = definition.split()
        named = (f"v{n}={argument.rpartition('=')[2]}" for n, argument in enumerate(arguments))
        definition = " ".join([point, *named])
        try:
            fetches = helpers.sites(binary, definition)[0].fetches
        except bpfload.ResolveError:
            continue  # this build keeps no value for it anywhere
        sources.append(program(len(sources), binary, definition, fetches))
        counts += len(hits)
    spec = bpfload.read(compile_bpf(COMMON + "\n".join(sources)))
    with bpfload.load(spec) as session, open(os.devnull, "w") as nowhere:
        events = session.events("hits", bytes)
        session.spawn([binary], stdout=nowhere)
        records = [bytes(record) for record in events]
    assert len(sources) >= 20
    assert len(records) > 0.9 * counts
    assert sum(HEAD.unpack_from(record)[1] == 0 for record in records) > 0.8 * len(records)
    launcher = Launcher(spec, live_target(), Options())
    for record in records:
        assert HEAD.unpack_from(replay(launcher, record)) == HEAD.unpack_from(record)
