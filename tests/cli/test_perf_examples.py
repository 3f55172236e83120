"""The example programs in Debian's linux-perf, unmodified."""

from pathlib import Path

import pytest

import bpfload
from support import kernel, require

pytestmark = pytest.mark.root
EXAMPLES = Path("/usr/share/doc/linux-perf/examples/bpf")


@pytest.fixture
def example(compile_bpf):
    def build(name):
        files = kernel("6.1")
        folders = [
            files.common_headers / "arch/x86/include",
            files.headers / "arch/x86/include/generated",
            files.common_headers / "include",
            files.headers / "include",
            files.common_headers / "arch/x86/include/uapi",
            files.headers / "arch/x86/include/generated/uapi",
            files.common_headers / "include/uapi",
            files.headers / "include/generated/uapi",
        ]
        return compile_bpf(
            Path(require(EXAMPLES / f"{name}.c")),
            *("-D__KERNEL__", "-D__NR_CPUS__=256", "-DLINUX_VERSION_CODE=0x60100", "-w"),
            *("-I/usr/include/perf", "-I/usr/include/perf/bpf"),
            *(f"-I{folder}" for folder in folders),
            *("-include", str(files.common_headers / "include/linux/kconfig.h")),
        )

    return build


@pytest.mark.parametrize(
    "name", ["augmented_raw_syscalls", "augmented_syscalls", "empty", "hello", "sys_enter_openat"]
)
def test_loads(example, cli, name):
    rows = cli("check", "--json", example(name)).rows("program")
    assert all(row["loaded"] for row in rows)
    assert bool(rows) == (name != "empty")
    cli("run", example(name), "--", "true")


def test_hello_prints(example, cli):
    assert "Hello, world\n" in cli("run", example("hello"), "--", "cat", "/dev/null").stdout


def test_etcsnoop_is_rejected_with_its_reason(example, cli):
    message = cli("check", example("etcsnoop"), status=1).stderr
    assert "etcsnoop.c:" in message
    assert "cause:" in message


@pytest.mark.guest("6.1")
def test_5sec_loads_and_attaches(example):
    with bpfload.load(example("5sec")) as session:
        session.spawn(["true"]).wait()
        assert [site.site.function for site in session.sites] == ["hrtimer_nanosleep"]
        assert session.sites[0].link_fd
