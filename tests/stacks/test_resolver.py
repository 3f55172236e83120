"""The resolver names each stack as of its own moment, in bounded memory."""

import gc
import time

from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.kernel.runtime.process import Command
from bpfload.perfdata.records import MODE_USER, Mmap
from bpfload.stacks import processes
from bpfload.stacks.resolver import StackResolver
from bpfload.stacks.symbolizer import Frame, Symbolizer

REPORTS_AND_EXECUTES = r"""
#include <stdio.h>
#include <time.h>
#include <unistd.h>
void NAME(void) {}
int main(int argc, char **argv) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%ld %ld\n", now.tv_sec * 1000000000L + now.tv_nsec, (long)NAME);
    fflush(stdout);
    return argc > 1 && execv(argv[1], argv + 1);
}"""


def test_an_execve_does_not_rename_an_earlier_stack(compile_native, tmp_path):
    programs = [
        compile_native(REPORTS_AND_EXECUTES.replace("NAME", name), "-no-pie")
        for name in ("before", "latter")
    ]
    resolver = StackResolver()
    with open(tmp_path / "out", "w") as out, Command(programs, stdout=out) as command:
        resolver.follow(MappingWatcher(resolver.symbolizer, command.pid))
        command.release()
        assert command.wait() == 0
    resolver.poll()
    lines = (tmp_path / "out").read_text().splitlines()
    moments = [tuple(map(int, line.split())) for line in lines]
    assert moments[0][1] == moments[1][1] and moments[1][0] < time.monotonic_ns()
    stacks = [resolver.from_addresses(command.pid, when, [address]) for when, address in moments]
    resolver.close()
    assert [stack.frames[0].symbol for stack in stacks] == ["before", "latter"]


def test_many_processes_share_one_bound_on_remembered_frames(monkeypatch):
    def frames_alive():
        return sum(type(thing) is Frame for thing in gc.get_objects())

    monkeypatch.setattr(processes, "_MOST_REMEMBERED", 1000)
    symbolizer, before = Symbolizer(live=False), frames_alive()
    for pid in range(1, 51):
        symbolizer.apply(Mmap(pid, pid, 0x1000, 0x1000, 0, f"[heap of {pid}]", prot=0))
        frames = symbolizer.call_chain(pid, range(0x1100, 0x1100 + 333), MODE_USER)
        assert [frame.dso for frame in frames] == [f"[heap of {pid}]"] * 333
    assert 333 <= frames_alive() - before <= 1000 + 333
