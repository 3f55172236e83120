"""A probe on a return moves back to the stack protector's jump, and sees the same calls."""

import platform

import pytest

from bpfload.kernel.host.target import live_target
from bpfload.query.preview import Preview
from tests.planner.calls.helpers import build, traced

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="arm64 emulates returns")
FUNCTIONS = "small", "narrow", "large", "varying", "crowded", "smashes", "thrown"
PROTECTED = "-fstack-protector-strong", "-U_FORTIFY_SOURCE", "-w"


@pytest.mark.root
@pytest.mark.parametrize(
    ("compiler", "flag"),
    [
        ("gcc", "-fomit-frame-pointer"),
        ("clang", "-fno-omit-frame-pointer"),
        pytest.param(
            "gcc", "-fno-omit-frame-pointer", marks=[pytest.mark.slow, pytest.mark.also_guest]
        ),
        pytest.param("clang", "-fomit-frame-pointer", marks=pytest.mark.slow),
    ],
)
def test_each_return_has_its_values(tmp_path, compiler, flag):
    program = build("protected.c", *PROTECTED, flag, compiler=compiler)
    definitions = [f"{name}%return n $retval" for name in FUNCTIONS]
    plan = Preview(definitions, live_target(), binary=program).plan("process")
    moved = {each.site.function for each in plan.attachments if each.point.moved_by < 0}
    assert len(moved) >= 3 and "smashes" in moved

    result = traced(tmp_path, ["probe", "-x", program, *definitions], [program])
    hits = (f"{h['function']} {h['args']['n']} {h['args']['retval']}" for h in result.of("hit"))
    assert list(hits) == result.printed.splitlines()
    assert result.unreturned() == {"thrown": (1, 0, 0), "smashes": (0, 1, 0)}


@pytest.mark.root
def test_an_object_sees_what_the_kernels_probe_would_show(compile_bpf, tmp_path):
    program = build("protected.c", *PROTECTED)
    hooks = [f"--attach={name}={program}:crowded" for name in ("before", "where", "whose")]
    seen = traced(tmp_path, ["run", compile_bpf("results.bpf.c"), *hooks], [program]).variables()
    assert (seen["seen_sp"], seen["seen_ip"]) == (seen["entered_sp"], seen["returns_to"])
    assert seen["seen_function"] == seen["function"] != 0
