"""One object, run by perf 6.1's own loader and prologue, and by bpfload."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import require

TRACE = Path("/sys/kernel/tracing/trace")


def picked_by(run):
    TRACE.write_text("")
    run()
    return [int(offset) for offset in re.findall(r"picked (-?\d+)", TRACE.read_text())]


@pytest.mark.guest("6.1")
@pytest.mark.slow
def test_picks_the_seeks_that_perf_picks(compile_bpf, compile_native, guest_kernel, cli, tmp_path):
    perf, seeker = require("perf"), compile_native("seeker.c")
    program = shutil.copy(compile_bpf("seek.bpf.c"), tmp_path / "seek.o")
    record = [perf, "record", "-N", "-B", "--no-bpf-event", "--vmlinux", guest_kernel.vmlinux]
    record += ["-o", tmp_path / "perf.data", "-e", program, seeker]

    theirs = picked_by(lambda: subprocess.run(record, check=True))
    ours = picked_by(lambda: cli("run", program, "--", seeker))
    assert theirs == [offset for offset in range(-20, 60) if offset % 4 and not offset % 3]
    assert ours == theirs
