"""Each command's budget of imports. Importing is most of what a short command costs."""

import sys

import pytest

from support import CHECKOUT

EXAMPLES = CHECKOUT / "examples"
# Each of these costs from 10 ms to several hundred.
HEAVY = {"asyncio", "capstone", "elftools", "numpy", "pandas", "subprocess"}
ROOT = pytest.mark.root


@pytest.mark.parametrize(
    ("command", "most", "without"),
    [
        ("--version", 6, "formats kernel"),
        ("asm {listing} -o {out}", 41, "planner lang vm"),
        ("disasm {object}", 58, "planner sites vm"),
        ("inspect {object}", 63, "sites kernel.linux vm"),
        ("explain {object}", 99, "kernel.session formats.dwarf lang.ir"),
        ("step -q {code}", 101, "kernel.session formats.dwarf lang.ir"),
        ("sites -x {app} handle", 170, "kernel.session stacks objects.reader planner"),
        pytest.param("check {object}", 99, "kernel.session formats.dwarf lang.ir", marks=ROOT),
        pytest.param("run {object} -- true", 151, "formats.dwarf stacks query", marks=ROOT),
        pytest.param("trace -o {out} -- true", 152, "formats.dwarf stacks query", marks=ROOT),
        pytest.param("record -o {out} -- true", 94, "kernel.session query", marks=ROOT),
        pytest.param("probe -x {app} handle -- true", 291, "record trace vm", marks=ROOT),
    ],
)
def test_budget(cli, compile_bpf, compile_native, tmp_path, command, most, without):
    (tmp_path / "one.s").write_text("r0 = 1\nexit\n")
    files = {
        "object": compile_bpf(EXAMPLES / "opens.bpf.c"),
        "app": compile_native(EXAMPLES / "demo/server.c"),
        "listing": EXAMPLES / "by_number.s",
        "code": tmp_path / "one.s",
        "out": tmp_path / "out",
    }
    words = [word.format(**files) for word in command.split()]
    report = cli(*words, program=[sys.executable, "-X", "importtime", "-m", "bpfload"]).stderr
    loaded = {line.split("|")[-1].strip() for line in report.splitlines() if "|" in line}
    ours = {name.removeprefix("bpfload.") for name in loaded if name.startswith("bpfload.")}
    assert 0 < len(ours) <= most
    assert not ours & set(without.split())
    assert not loaded & HEAVY
