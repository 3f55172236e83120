"""A uprobe moves to an instruction that the kernel emulates, and nobody can tell."""

import json
import platform
import random
import signal

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.query.preview import Preview
from support import compile_native, run_bpfload
from tests.planner import random_moves
from tests.planner.calls.test_instructions import assembly, function

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the assembly is x86's")
FUNCTIONS = 60


def probed(tmp_path, program, *words, status=0):
    rows = tmp_path / "rows.jsonl"
    flags = "--json", "-o", rows
    result = run_bpfload("probe", "-x", program, *words, *flags, "--", program, status=status)
    found = (json.loads(line) for line in rows.read_text().splitlines())
    return [row for row in found if row["kind"] == "hit"], result


def steps(program, *definitions):
    plan = Preview(definitions, live_target(), binary=program).plan("process")
    return [each.point.moved_by for each in plan.attachments]


def with_main(main, **bodies):
    functions = assembly("".join(function(name, body) for name, body in bodies.items()))
    declared = "".join(f"long {name}();" for name in bodies)
    return f"#include <stdio.h>\n{declared}\n{functions}\nint main(void) {{ {main}; return 0; }}\n"


@pytest.mark.root
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1, marks=[pytest.mark.also_guest, pytest.mark.slow_on("6.1", "6.12")]),
        2,
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 23)),
    ],
)
def test_moved_and_unmoved_probes_see_what_the_program_knows(tmp_path, seed):
    flags = ["-no-pie"] if seed % 2 == 0 else []
    program, rng = (
        compile_native(random_moves.program(seed, FUNCTIONS), *flags),
        random.Random(seed),
    )
    names = ["ip", "sp", *random_moves.REGISTERS]
    wanted = {f"f{n}": [*rng.sample(names, 3), "cell"] for n in range(FUNCTIONS)}
    definitions = [
        " ".join([name, *(f"{r}=%{r}:u64" for r in registers[:3]), "cell=@cell:u64"])
        for name, registers in wanted.items()
    ]
    assert sum(map(bool, steps(program, *definitions))) > FUNCTIONS // 6
    assert not any(steps(program, *(f"force=yes;{each}" for each in definitions)))

    for keys in ("", "force=yes;"):
        hits, result = probed(tmp_path, program, *(keys + each for each in definitions))
        calls = random_moves.calls_in(result.stderr)
        assert len(calls) == 2 * FUNCTIONS
        expected = [(name, {key: values[key] for key in wanted[name]}) for name, values in calls]
        assert [(hit["function"], hit["args"]) for hit in hits] == expected


@pytest.mark.root
def test_an_object_sees_the_registers_as_they_were(compile_bpf, capfd):
    program = compile_native(random_moves.program(0, FUNCTIONS))
    hook = {"note": f"uprobe.multi/{program}:f[0-9]*"}
    plan = bpfload.plan(compile_bpf("moved.bpf.c"), attach=hook, only=["note"])
    assert sum(bool(each.point.moved_by) for each in plan.attachments) > FUNCTIONS // 4
    with bpfload.load(plan) as session:
        session.spawn([program])
        session.wait()
        hits = session.variables["hits"][: session.variables["count"]]

    knows_function = plan.target.has("uprobe_multi")
    expected = [
        (r["ip"], r["sp"], r["di"] & 0xFFFF_FFFF, r["si"], r["ip"] if knows_function else 0, 0)
        for _, r in random_moves.calls_in(capfd.readouterr().err)
    ]
    assert [(h.ip, h.sp, h.di, h.si, h.function, h.cookie) for h in hits] == expected


def test_an_object_that_could_tell_stays(compile_bpf):
    program = compile_native(with_main("f()", f="sub $8, %rsp; push %rbx; add $16, %rsp"))
    steps = {"counts": 4, "note": 4}
    steps |= dict.fromkeys(("flags", "callee", "copies", "walks", "saved", "full_stack"), 0)
    for name, step in steps.items():
        hook = {name: f"uprobe/{program}:f"}
        plan = bpfload.plan(compile_bpf("moved.bpf.c"), attach=hook, only=[name])
        assert [each.point.moved_by for each in plan.attachments] == [step], name


@pytest.mark.root
def test_the_call_that_crashes_is_a_hit(tmp_path):
    program = compile_native(with_main("f(0L)", f="endbr64; mov (%rdi), %eax; push %rax"))
    hits, _ = probed(tmp_path, program, "f arg0:u64", status=128 + signal.SIGSEGV)
    assert [hit["args"] for hit in hits] == [{"arg0": 0}]


@pytest.mark.root
@pytest.mark.parametrize(
    "order", [pytest.param((0, 4, 7), marks=pytest.mark.also_guest("6.1")), (7, 4, 0), (4, 0, 7)]
)
def test_probes_on_the_way_keep_their_order(tmp_path, order):
    program = compile_native(with_main("f(5L)", f="endbr64; inc %rdi; jmp 1f; 1:"))
    hits, _ = probed(tmp_path, program, *(f"at{n}=f+{n} di=%di:u64" for n in order))
    expected = [("at0", 5), ("at4", 5), ("at7", 6)]
    assert [(hit["probe"], hit["args"]["di"]) for hit in hits] == expected


@pytest.mark.root
def test_a_stack_starts_where_the_probe_was_asked_for(cli):
    source = """
    __attribute__((noipa)) long g(char *text) { return *text; }
    __attribute__((noipa)) long f(long n) { return g("x") + 1; }
    int main(void) { return f(1) == 0; }
    """
    program = compile_native(source, "-fcf-protection", "-fomit-frame-pointer")
    assert steps(program, "f") != [0]
    results = (
        cli("probe", "-x", program, f, "--stack", "--", program) for f in ("f", "force=yes;f")
    )
    moved, unmoved = ([line.strip() for line in r.stdout.splitlines()[1:]] for r in results)
    assert moved == unmoved
    assert moved[0].startswith("f+0x0 ") and moved[1].startswith("main+")


def test_sites_shows_each_cost(cli):
    bodies = {
        "pushes": "push %rbx; pop %rbx",
        "tests": "test %edi, %edi; je 1f; 1:",
        "loads": "mov (%rdi), %eax; jmp 1f; 1:",
        "loops": "xor %eax, %eax; 1: dec %edi; jne 1b",
        "clears": "xor %edi, %edi; jmp 1f; 1:",
        "frees": "add $4096, %rsp; jmp 1f; 1:",
        "computes": "test %edi, %edi; je 1f; 1: lea 1b(%rip), %rax; sub %rdi, %rax; jmp *%rax",
    }
    program = compile_native(with_main("", **bodies))
    rows = cli("sites", "--json", "-x", program, *(f"{name} arg0" for name in bodies)).rows("site")
    costs = [(row["cost"], row["moved_by"]) for row in rows]
    assert costs == [("emulated", 0), ("emulated", 2), *[("stepped", 0)] * 5]
    lines = cli("sites", "-x", program, "pushes", "tests", "loads").stdout.splitlines()
    ends = [line.rpartition("  ")[2] for line in lines if not line.startswith(" ")]
    assert ends == ["(emulated)", "(emulated at +2)", "(single-stepped)"]


@pytest.mark.root
def test_a_script_moves_too(cli, tmp_path):
    source = """
    long total = 5;
    __attribute__((noipa)) long g(long a, long b) { return a * b; }
    __attribute__((noipa)) long f(long a) { return g(a + 7, a) + total; }
    int main(void) { return f(3) != 35; }
    """
    program, script = compile_native(source, "-fcf-protection"), tmp_path / "moved.py"
    script.write_text(
        f"from bpfload.script import on\n@on('f', binary='{program}')\n"
        "def enter(a, total):\n    print(a, total)\n"
    )
    assert all(each.point.moved_by > 0 for each in bpfload.plan(script).attachments)
    assert "3 5" in cli("run", script, "--", program).stdout
