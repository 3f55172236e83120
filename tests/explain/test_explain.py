import re
import subprocess
from typing import get_args

import pytest

import bpfload
from bpfload.api.jit import kernel_code
from bpfload.asm.insn import Part
from bpfload.explain.text import PARTS
from support import require


@pytest.fixture
def explain(cli, compile_bpf, compile_native):
    def run(*options, machine="x86_64"):
        app = compile_native("inlined.c", machine=machine)
        hook = f"on_sale=exec={app};sale=charge order->price"
        return cli("explain", compile_bpf("shown.bpf.c"), "--attach", hook, *options).stdout

    return run


def test_every_part_of_a_program_has_a_heading():
    assert set(PARTS) == set(get_args(Part))


def test_says_which_sites_share_a_program_and_why(explain):
    programs = explain().split("\nprogram ")[1:]
    sites = sorted(sorted(re.findall(r"inlined at (\w+)", program)) for program in programs)
    assert sites == [["again", "first"], ["second"]]
    assert "shared   by these 2 sites" in "".join(programs)
    assert re.search(
        r"apart    from program 1, as price is at .*%[sd]i.* here, and at", programs[1]
    )
    assert "as in program 1" in programs[1]


def test_every_generated_instruction_has_a_reason(explain, mini_kernel):
    said = explain("--btf", mini_kernel.btf)
    parts = dict(re.findall(r"  -- (.*)\n((?:.+\n)+)", said.split("\nprogram ")[1]))
    assert list(parts) == ["scope guard", "prologue", "your code", "your code: add()"]
    for part in ("scope guard", "prologue"):
        lines = re.findall(r"^ +\d+  .*", parts[part], re.M)
        assert len(lines) > 5
        assert all("  # " in line for line in lines)
    offset = mini_kernel.target().btf().first("task_struct").member("tgid").bit_offset // 8
    assert f"task_struct.tgid is {offset}\n" in parts["your code"]
    for wanted in ("# shown.bpf.c:15  long *sum", "call bpf_map_lookup_elem", "= sums ll"):
        assert wanted in parts["your code: add()"]


def test_plans_for_arm64_on_any_host(explain, guest_kernel):
    said = explain("--arch", "arm64", "-a", "--btf", guest_kernel.vmlinux, machine="aarch64")
    assert "%x0" in said and "%x1" in said
    assert "scope guard" not in said


def test_graphviz_reads_the_graph(explain):
    command = [require("dot"), "-Tplain"]
    done = subprocess.run(command, input=explain("--dot"), text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    drawn = done.stdout.replace("\\\n", "")
    nodes = dict(re.findall(r"^node (\w+) (.*)", drawn, re.M))
    edges = re.findall(r"^edge (\w+) (\w+)", drawn, re.M)
    assert all("\\l" in label for label in nodes.values()), "an edge leads to no block"
    assert set(nodes) - {head for _, head in edges} == {"p0_0", "p1_0"}
    for node, label in nodes.items():
        last = label.split("\\l")[-2]
        wanted = 2 if "  if " in last else 0 if "  exit" in last else 1
        assert sum(tail == node for tail, _ in edges) == wanted + label.count("call add"), label


@pytest.mark.root
@pytest.mark.also_guest("6.1", "arm64")
def test_the_kernels_code_stands_by_its_instruction(compile_bpf, compile_native):
    hook = f"exec={compile_native('inlined.c')};sale=first order->price"
    plan = bpfload.plan(compile_bpf("shown.bpf.c"), attach={"on_sale": hook}, system_wide=True)
    beside, slot, by_helper = kernel_code(plan)[0], 0, {}
    for insn in plan.programs[0].insns:
        if insn.is_call and not insn.src:
            by_helper[insn.imm] = "\n".join(beside[slot])
        slot += insn.slots
    lookup, printk = by_helper[1], by_helper[6]
    assert re.search(r"verifier  if [rw]\d >= 7 goto", lookup)
    assert re.search(r"jit .* (cmp \w+, #?7|mov \w+, #7)", lookup)
    assert printk.startswith("verifier  removed") and "jit" not in printk
