"""Return probes change nothing, and report every call, however it ends."""

import itertools
import platform
import shutil
import subprocess
from collections import Counter

import pytest

from support import SHARED, compile_go, require
from tests.planner.calls.helpers import HERE, STRIPPED, build, probed, traced

pytestmark = pytest.mark.root
EVERYWHERE = pytest.mark.also_guest("6.1", "6.12", "arm64")
OLD_AND_ARM = pytest.mark.also_guest("6.1", "arm64")  # 6.12 is like the host in these
# For each case of stacks.cc: the function, its results, and its unwound and unfinished calls.
CASES = {
    "exceptions": ("risky", [0, 7, 21, 28], (1, 0, 0)),
    "handlers": ("shielded", [8, -2, 22], None),
    "thread_exit": ("quits", [5], (0, 1, 0)),
    "migrating_fibers": ("yields", [100, 101, 102], None),
    "long_jump": ("leaps", [0, 2], (1, 0, 0)),
    "caller": ("sees_caller", [1], None),
    "recursion": ("descends", list(range(1, 301)), None),
    "signal_handler": ("faults", [], (0, 1, 0)),
}
TAILS = [
    "first", "middle", "apply", "number", "length", "choose", "is_even", "is_odd", "drain", "hidden"
]  # fmt: skip
TAIL_RETURNS = [
    *[("middle", 1111), ("first", 1111), ("first", 2), ("apply", 1001), ("apply", 2)],
    *[("number", 41), ("length", 4)],
    *[("choose", result) for result in (20, 1001, 22, 0, 24, 25, -1)],
    *[("is_even", 1), ("is_odd", 1)] * 3,
    *[("is_even", 1), ("drain", 9)],
]


def stacks(*flags):
    return build("stacks.cc", "-pthread", *flags, compiler="g++")


@pytest.mark.parametrize("case", CASES)
def test_a_call_may_end_in_any_way(tmp_path, case):
    function, results, lacking = CASES[case]
    run = probed(tmp_path, stacks(), [function], case)
    assert run.returns() == [(function, result) for result in results]
    assert run.unreturned() == ({function: lacking} if lacking else {})


@EVERYWHERE
@pytest.mark.slow_on("6.1", "6.12")
def test_all_those_ways_in_a_stripped_program(tmp_path):
    program, cases = stacks(*STRIPPED), [case for case in CASES if case != "handlers"]
    definitions = [f"{CASES[case][0]}%return $retval:s32" for case in cases]
    script = "; ".join(f"{program} {case}" for case in cases)
    run = traced(tmp_path, ["probe", "-x", program, *definitions], ["sh", "-c", script])
    assert run.returns() == [(CASES[c][0], result) for c in cases for result in CASES[c][1]]
    assert run.unreturned() == {CASES[c][0]: CASES[c][2] for c in cases if CASES[c][2]}


def test_a_forked_child_returns_too(tmp_path):
    run = probed(tmp_path, stacks(), ["forks"], "child")
    assert sorted(run.returns()) == [("forks", 1), ("forks", 2)] and not run.unreturned()


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ()),
        ("gcc", STRIPPED),
        ("gcc", ("-fno-plt", "-fcf-protection=full", *STRIPPED)),
        ("gcc", ("-fno-pie", "-no-pie", "-fno-asynchronous-unwind-tables", *STRIPPED)),
        ("gcc", ("-mfunction-return=thunk", "-mindirect-branch=thunk", "-fcf-protection=none")),
        ("gcc", ("-mfunction-return=thunk-inline", "-fcf-protection=none")),
        ("gcc", ("-mtune=k8", "-fuse-ld=mold")),
        ("gcc", ("-static",)),
        ("clang", ("-Os", "-fuse-ld=lld")),
        ("clang", ("-fbasic-block-sections=all", "-fuse-ld=lld")),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_tail_calls_are_followed(tmp_path, compiler, flags):
    if platform.machine() != "x86_64":
        pytest.skip("these options are x86's")
    run = probed(tmp_path, build("tails.c", *flags, compiler=compiler), TAILS)
    assert run.returns() == TAIL_RETURNS
    assert run.unreturned() == {"hidden": (0, 0, 2)}


@pytest.mark.guest("6.1", "6.12", "arm64")
@pytest.mark.slow_on("6.12")
def test_tail_calls_on_other_kernels(tmp_path):
    run = probed(tmp_path, build("tails.c", *STRIPPED), TAILS)
    assert run.returns() == TAIL_RETURNS
    assert run.unreturned() == {"hidden": (0, 0, 2)}


@pytest.mark.guest("arm64")
def test_returns_that_check_a_signature(tmp_path):
    program = stacks("-march=armv8.3-a", "-mbranch-protection=pac-ret+leaf")
    assert b"\xff\x0b\x5f\xd6" in program.read_bytes()  # retaa
    run = probed(tmp_path, program, ["descends"], "recursion")
    assert run.returns() == [("descends", n) for n in range(1, 301)] and not run.unreturned()
    run = probed(tmp_path, program, ["risky"], "exceptions")
    assert [result for _, result in run.returns()] == CASES["exceptions"][1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the function is in x86's assembly")
def test_a_function_that_frees_its_arguments(tmp_path):
    program = build(r"""
        asm(".text; .globl frees; .type frees, @function; frees: call getpid@plt; pop %rcx;"
            "pop %rax; push %rcx; ret; .size frees, .-frees");
        int main(void)
        {
            for (long n = 0; n < 3; n++)
                asm volatile("push %0; call frees" :: "b"(n) : "rax", "rcx", "r11", "memory");
        }""", "-mno-red-zone", "-Wl,-z,now")  # fmt: skip
    run = probed(tmp_path, program, ["frees"])
    assert run.returns() == [("frees", n) for n in range(3)] and not run.unreturned()


def test_a_handler_in_a_piece_of_its_own(tmp_path):
    source = (HERE / "stacks.cc").read_text().replace("noipa", "noinline")
    program = build(source, "-pthread", "-fbasic-block-sections=all", compiler="clang++")
    run = probed(tmp_path, program, ["shielded"], "handlers")
    assert [result for _, result in run.returns()] == CASES["handlers"][1]


@pytest.mark.parametrize("probes", [["spawn"], ["spawn", "split"], ["spawn", "twin"]])
def test_a_forked_child_returns_after_a_tail_call(tmp_path, probes):
    program = build("""
        #include <sys/wait.h>
        #include <unistd.h>
        __attribute__((noipa)) int split(void) { return fork() ? 1 : 2; }
        __attribute__((noipa)) int spawn(void) { return split(); }
        __attribute__((noipa)) int twin(void) { return fork(); }
        int main(void)
        {
            if (spawn() == 2 || split() == 2 || !twin())
                _exit(0);
            while (wait(0) > 0);
        }""")
    run = probed(tmp_path, program, probes)
    calls = {"spawn": 1, "split": 2, "twin": 1}
    assert Counter(name for name, _ in run.returns()) == {name: 2 * calls[name] for name in probes}
    assert {("spawn", 1), ("spawn", 2)} <= set(run.returns()) and not run.unreturned()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the function is in x86's assembly")
def test_no_probe_goes_into_a_table_inside_a_function(tmp_path):
    program = build(r"""
        #include <stdio.h>
        asm(".text; .globl entry; .type entry, @function; entry: push %rax; call getpid@plt;"
            "pop %rax; movzbl 1f+1(%rip), %eax; ret; 1: .byte 0x50, 0xc3; .size entry, .-entry");
        int entry(void);
        int main(void) { printf("%d", entry()); }""")
    assert probed(tmp_path, program, ["entry"]).returns() == [("entry", 0xC3)]


def test_a_tail_callee_is_no_hit_when_others_call_it(tmp_path):
    run = probed(tmp_path, build("tails.c"), ["middle"])
    assert run.returns() == [("middle", 1111)]


def test_a_chain_of_tail_calls_beyond_the_limit_is_counted(tmp_path):
    source = (HERE / "tails.c").read_text().replace("two + 4", "two + 98")
    run = probed(tmp_path, build(source), ["is_even", "is_odd"])
    assert {result for _, result in run.returns()} == {1}
    assert len(run.returns()) + sum(unseen for *_, unseen in run.unreturned().values()) == 101


@OLD_AND_ARM
def test_each_call_has_one_entry_and_then_one_return(tmp_path):
    """`drain` starts with a loop, and `apply` may be nothing but a jump."""
    program, names = build("tails.c"), ("drain", "apply", "last")
    definitions = [f"{name}{end}" for name in names for end in ("%return", "")]
    run = traced(tmp_path, ["probe", "-x", program, *definitions, "--stack"], [program])
    depths = itertools.accumulate(-1 if "%" in hit["probe"] else 1 for hit in run.of("hit"))
    assert list(depths) == [1, 0, 1, 0, 1, 2, 1, 0, 1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("-ldflags=-s -w",), marks=OLD_AND_ARM)], ids=["whole", "stripped"]
)
def test_go_needs_no_force(tmp_path, flags):
    program = compile_go(HERE / "moving.go", *flags)
    result = "%x0" if platform.machine() == "aarch64" else "%ax"
    points = ["main.climb", f"main.climb%return retval={result}", "main.fragile%return"]
    run = traced(tmp_path, ["probe", "-x", program, *points], [program])
    assert sum(hit["probe"] == "main.climb" for hit in run.of("hit")) == 200
    assert sorted(result for _, result in run.returns()) == sorted(list(range(50)) * 4)
    assert run.unreturned() == {"main.fragile": (1, 0, 0)}


def test_a_rust_panic(tmp_path):
    source = require(SHARED / "faults/panic.rs")
    program = tmp_path / "panic"
    subprocess.run([require("rustc"), "-O", "-g", source, "-o", program], check=True)
    run = probed(tmp_path, program, ["panic::parse"])
    assert [result for _, result in run.returns()] == [0, 10, 30]
    assert run.unreturned() == {"panic::parse": (1, 0, 0)}


@pytest.mark.also_guest("arm64")
def test_an_entry_point_has_no_return_address(tmp_path):
    program = build('#include <stdio.h>\nint main(int n, char **v) { printf("%d %s", n, v[2]); }')
    run = traced(tmp_path, ["probe", "-x", program, "*%return"], [program, "a", "b"])
    assert run.printed == "3 b" and run.unreturned() == {"_start": (0, 1, 0)}


def test_setjmp_in_a_copy_of_libc(tmp_path):
    library = shutil.copy(f"/lib/{platform.machine()}-linux-gnu/libc.so.6", tmp_path)
    command, environment = [stacks(), "long_jump"], {"LD_LIBRARY_PATH": str(tmp_path)}
    words = ["probe", "-x", library, "_setjmp%return $retval:s32"]
    run = traced(tmp_path, words, ["env", *(f"{k}={v}" for k, v in environment.items()), *command])
    # One call is that of libc's own start-up.
    assert [result for _, result in run.returns()] == [0] * 4 and not run.unreturned()


@pytest.mark.parametrize(
    ("options", "start"), [((), 0), (("--stack-size", "0"), 1)], ids=["unwound", "pointers"]
)
def test_a_stack_passes_a_pending_return(tmp_path, options, start):
    program = build("tails.c", "-O0")
    words = ["probe", "-x", program, "last+4", "last%return", "middle%return", "--stack", *options]
    run = traced(tmp_path, words, [program])
    names = [[frame["symbol"] for frame in hit["stack"]] for hit in run.of("hit")[:3]]
    whole = ["last", "middle", "first"]
    expected = [whole, whole[start:], whole[start + 1 :]]
    assert [stack[: stack.index("main")] for stack in names] == expected


@pytest.mark.parametrize("where", ["program", "library"])
def test_a_leaf_that_a_signal_interrupts(tmp_path, where):
    """The handler runs on a higher stack and calls the leaf again. Then it jumps out of another."""
    leaf = '__attribute__((noipa)) int peek(volatile int *p) { asm("nop"); return *p; }'
    if where == "library":
        library = build(leaf, "-shared", "-fPIC", name="libpeek.so")
        program = build("interrupted.c", "-pthread", library)
    else:
        library = program = build(["interrupted.c", leaf], "-pthread")
    run = traced(tmp_path, ["probe", "-x", library, "peek%return $retval"], [program])
    assert run.printed == "0 5" and run.returns() == [("peek", 5), ("peek", 0)]
    assert sum(run.unreturned()["peek"]) == 1


@OLD_AND_ARM
def test_a_global_at_a_return(tmp_path):
    program = build("tails.c", "-pie", "-fPIE")
    run = traced(
        tmp_path, ["probe", "-x", program, "middle%return @sink", "last%return @sink"], [program]
    )
    assert [hit["args"]["sink"] for hit in run.of("hit")[:3]] == [111, 111, 2]


@EVERYWHERE
@pytest.mark.slow_on("6.12")
def test_an_objects_return_probes(tmp_path, compile_bpf):
    program = stacks(*STRIPPED)
    words = ["run", compile_bpf("results.bpf.c"), "--only", "single", "--only", "multi"]
    words += ["--attach", f"single={program}:risky", "--attach", f"multi={program}:yield*"]
    script = f"{program} exceptions; {program} migrating_fibers"
    run = traced(tmp_path, words, ["sh", "-c", script])
    seen = run.variables()
    assert seen["results"][: seen["count"]] == [0, 7, 21, 28, 100, 101, 102]
    assert run.unreturned() == {"risky": (1, 0, 0)}


@EVERYWHERE
@pytest.mark.slow_on("6.12")
def test_an_object_sees_the_registers_of_a_return_probe(tmp_path, compile_bpf):
    """As under the kernel's own: it is in the caller, and can ask whose return it is."""
    program = build(["tails.c", "#include <signal.h>\nvoid *uses = sigaltstack;"])
    words = ["run", compile_bpf("results.bpf.c")]
    for name in ("before", "where", "whose"):
        words += ["--only", name, "--attach", f"{name}={program}:middle"]
    seen = traced(tmp_path, words, [program]).variables()
    assert (seen["seen_ip"], seen["seen_sp"]) == (seen["returns_to"], seen["entered_sp"])
    assert seen["seen_function"] == seen["function"] != 0


def test_what_a_later_function_asks_of_its_probe(tmp_path, compile_bpf, cli):
    source = """
        #include "vmlinux.h"
        #include <bpf/bpf_helpers.h>
        char LICENSE[] SEC("license") = "GPL";
        struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1);
                 __type(key, int); __type(value, int); } next SEC(".maps");
        long cookie = -1;
        static __noinline void ask(void *ctx) { cookie = bpf_get_attach_cookie(ctx); }
        SEC("?uretprobe") int calls(void *ctx) { ask(ctx); return 0; }
        SEC("?uretprobe") int jumps(void *ctx) { bpf_tail_call(ctx, &next, 0); return 0; }"""
    program, words = build("tails.c"), ["run", compile_bpf(source), "--only"]
    run = traced(tmp_path, [*words, "calls", "--attach", f"calls={program}:first"], [program])
    assert run.variables()["cookie"] == 0
    said = cli(*words, "jumps", "--attach", f"jumps={program}:first", "--", program, status=1)
    assert "answers only the first program" in said.stderr


def test_a_stack_at_a_return_from_libc_starts_in_the_caller(tmp_path):
    """Frame pointers alone would skip that caller, as the callee's frame is gone."""
    library = shutil.copy(f"/lib/{platform.machine()}-linux-gnu/libc.so.6", tmp_path)
    words = ["probe", "-x", library, "strtol%return", "--stack", "--stack-size", "0"]
    run = traced(tmp_path, words, ["env", f"LD_LIBRARY_PATH={tmp_path}", build("tails.c", "-O0")])
    [hit] = run.of("hit")
    assert [frame["symbol"] for frame in hit["stack"][:2]] == ["number", "main"]


def test_sites_says_which_probe_is_used(cli):
    program = build("tails.c")
    points = ["last%return", "first%return", "hidden%return", "force=yes;apply%return"]
    by_point = [cli("sites", "--json", "-x", program, point).rows("site")[0] for point in points]
    assert [row["return_probe"] for row in by_point] == ["uretprobe", "exits", "exits", "uretprobe"]
    assert [row["may_end_unseen"] for row in by_point] == [False, False, True, False]
    assert by_point[1]["tail_calls"] == ["middle", "last"]
    assert "2 exits" in cli("sites", "-x", program, "first%return").stdout
