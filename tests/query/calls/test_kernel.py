"""Where did this EINVAL come from? Linux refuses an option's length in a function that we know."""

import re
import subprocess

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import require

pytestmark = [pytest.mark.root, pytest.mark.filterwarnings("ignore::bpfload.BpfWarning")]


@pytest.mark.parametrize(
    ("level", "options", "path"),
    [
        pytest.param(
            [],
            {"skip": ["[!ds]*", "do_[!s]*", "s[!ok]*"]},
            ["sock_setsockopt", "sk_setsockopt"],
            marks=pytest.mark.guest("6.12"),
        ),
        pytest.param(
            ["tcp"],
            {"into": ["tcp_setsockopt", "do_tcp_setsockopt"], "depth": 1},
            ["tcp_setsockopt", "do_tcp_setsockopt"],
            marks=[pytest.mark.guest("6.1", "6.12", "arm64"), pytest.mark.slow],
        ),
    ],
)
def test_without_debug_info(compile_native, monkeypatch, level, options, path):
    monkeypatch.setattr(type(live_target()), "debug_file", lambda self, module=None: None)
    with bpfload.calls("__sys_setsockopt", failed=True, **options) as tracer:
        program = tracer.spawn([compile_native("bad_option.c"), *level])
        [root] = tracer
    assert (program.returncode, root.args["optlen"], root.retval) == (0, 1, -22)
    failures = [call for call in root.walk() if call.error == "EINVAL"]
    assert [call.function for call in failures[-2:]] == path
    assert [call.depth for call in failures] == list(range(len(failures)))
    assert [call for call in root.walk() if call.deepest_failure] == failures[-1:]
    assert failures[-1].args["optlen"] == 1


@pytest.mark.guest("6.12")
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_with_debug_info_the_mark_has_lines(cli, compile_native, guest_kernel):
    result = cli(
        "calls", "--json", "--failed", "__sys_setsockopt", "--", compile_native("bad_option.c")
    )
    [deepest] = (row for row in result.rows("call") if row.get("deepest_failure"))
    assert (deepest["function"], deepest["error"]) == ("sk_setsockopt", "EINVAL")
    assert deepest["file"].endswith("net/core/sock.c")

    def gdb(*flags):
        return subprocess.check_output(
            [require("gdb"), "-batch", *flags, guest_kernel.vmlinux], text=True
        )

    listing = gdb("-ex", "disassemble sk_setsockopt")
    loads = re.findall(r"(0x\w+) <\+\d+>:\s+mov\w* +\$0xf*ffffffea,", listing)
    lines = gdb(*(word for address in loads for word in ("-ex", f"info line *{address}")))
    theirs = {f"{file}:{line}" for line, file in re.findall(r'Line (\d+) of ".*/(.*?)"', lines)}
    assert set(deepest["failed_at"]) == theirs != set()
