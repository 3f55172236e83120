"""A file is overwritten after its names have first been looked up."""

import json
import shutil
import subprocess
import sys

import pytest

SOURCE = r"""
#include <stdio.h>
const char padding[MEBIBYTES << 20] = {1};
__attribute__((noipa)) int early(int n) { return padding[n]; }
__attribute__((noipa)) int late(int n) { return padding[n] + 1; }
int main(void) { printf("%lu %lu\n", early, late), fflush(stdout); return getchar(); }
"""
# In a process of its own, which a SIGBUS would kill.
LOOK_UP = """
import json, subprocess, sys
from bpfload.stacks.symbolizer import Symbolizer

names = Symbolizer()
with subprocess.Popen(["./x"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
    early, late = map(int, process.stdout.readline().split())
    names.capture(process.pid)
    first = names.user_stack(process.pid, [early])
subprocess.run(sys.argv[1], shell=True, check=True)
binary = names.finder.find(names.processes.space(process.pid).mappings.at(late))
is_intact = binary and binary.file.data[:] == open("original", "rb").read()
print(json.dumps([first[0].symbol, names.user_stack(process.pid, [late])[0].symbol, is_intact]))
"""
SAME_SIZE = "dd if=/dev/zero of=x bs=4096 count=4 conv=notrunc"


@pytest.mark.parametrize(
    ("mebibytes", "change", "expected"),
    [
        (2, ": > x", ["early", "late", True]),
        (2, SAME_SIZE, ["early", "late", True]),
        (33, ": > x", ["early", None, None]),
        (33, "mv x y; : > y", ["early", None, None]),
        (33, SAME_SIZE, ["early", None, None]),
        (33, "cp original x", ["early", "late", True]),
        (33, "rm x", ["early", "late", True]),
    ],
)
def test_names_are_right_or_missing(compile_native, mebibytes, change, expected):
    built = compile_native(SOURCE, "-w", "-Wl,--build-id", f"-DMEBIBYTES={mebibytes}")
    shutil.copy(shutil.copy(built, "original"), "x")
    output = subprocess.check_output([sys.executable, "-c", LOOK_UP, change])
    assert json.loads(output) == expected
