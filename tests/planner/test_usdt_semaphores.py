"""A USDT semaphore is raised, and no other word is, however the file was linked."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import bpfload
from bpfload import proc
from bpfload.kernel.attach import semaphore_flags
from bpfload.kernel.host import processes
from support import SHARED, require
from support.cli import BPFLOAD

pytestmark = pytest.mark.root

# For each line that it reads, it prints the semaphore, and how many other mappings of the
# semaphore's place in the file hold something else than the file does there.
MARKS = r"""
#define _SDT_HAS_SEMAPHORES 1
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <sys/sdt.h>
volatile unsigned short app_tick_semaphore
    __attribute__((section(".probes"), visibility("hidden")));

static int wrong_words(struct dl_phdr_info *file, size_t size, void *count) {
    unsigned long at = (unsigned long)&app_tick_semaphore - file->dlpi_addr, offset = 0;
    const ElfW(Phdr) *part, *end = file->dlpi_phdr + file->dlpi_phnum;
    for (part = file->dlpi_phdr; part < end; part++)
        if (part->p_type == PT_LOAD && at - part->p_vaddr < part->p_filesz)
            offset = at - part->p_vaddr + part->p_offset;
    for (part = file->dlpi_phdr; offset && part < end; part++) {
        unsigned long alias = part->p_vaddr + offset - part->p_offset;
        if (part->p_type == PT_LOAD && alias != at && offset / 4096 >= part->p_offset / 4096 &&
            offset / 4096 <= (part->p_offset + part->p_filesz - 1) / 4096)
            *(int *)count += *(volatile short *)(file->dlpi_addr + alias) != 0;
    }
    return 0;
}
int serve(void) {
    while (getchar() != EOF) {
        int wrong = 0;
        if (app_tick_semaphore)
            STAP_PROBE2(app, tick, 1, 2);
        dl_iterate_phdr(wrong_words, &wrong);
        printf("%s %d\n", app_tick_semaphore ? "on" : "off", wrong);
        fflush(stdout);
    }
    return 0;
}
"""
MAIN = "int serve(void); int main(void) { return serve(); }"
OPENER = """
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **words) {
    getchar(); puts("ready"); fflush(stdout); getchar();
    return ((int (*)(void))dlsym(dlopen(words[1], RTLD_NOW), "serve"))();
}
"""


@pytest.fixture
def build(compile_native, tmp_path):
    def copy(source, linker, *flags):
        built = compile_native(source, "-D_GNU_SOURCE", f"-fuse-ld={linker}", *flags)
        return shutil.copy(built, tmp_path / "app")

    return copy


@pytest.fixture
def load(compile_bpf):
    path = compile_bpf(require(SHARED / "faults/usdt.bpf.c"))
    return lambda binary: bpfload.load(path, attach={"on_mark": f"{binary}:app:tick"})


@contextmanager
def running(*command):
    """Yields the process, and a function that gets its next answer."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask():
            process.stdin.write(b"\n")
            process.stdin.flush()
            return process.stdout.readline().decode().strip()

        yield process, ask


def eventually(ask, answer):
    end = time.monotonic() + 30
    while ask() != answer:
        assert time.monotonic() < end
        time.sleep(0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "linking",
    [
        pytest.param("lld", marks=pytest.mark.also_guest("6.12")),
        "lld -no-pie -Wl,-z,now",
        "lld -static",
        "mold",
        "gold",
        "bfd",
    ],
)
def test_a_command_and_its_children(build, load, linking):
    binary = build(require(SHARED / "faults/semaphore.c"), *linking.split())
    with load(binary) as session:
        session.spawn([binary]).wait()
        assert session.variables["hits"] == 5
        session.spawn(["sh", "-c", f"{binary}; {binary}"]).wait()
        assert session.variables["hits"] == 15


@pytest.mark.parametrize("linker", ["lld", "mold"])
def test_no_other_word_or_process_changes(build, load, linker, capfd):
    binary = build([MARKS, MAIN], linker)
    with running(binary) as (_, ask_bystander), load(binary) as session:
        assert ask_bystander() == "off 0"
        session.spawn(["sh", "-c", f"echo | {binary}"]).wait()
        assert ask_bystander() == "off 0"
    assert capfd.readouterr().out == "on 0\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("linker", ["lld", "mold"])
def test_a_running_process_and_two_sessions(build, load, linker):
    binary = build([MARKS, MAIN], linker)
    with running(binary) as (process, ask), load(binary) as first, load(binary) as second:
        assert ask() == "off 0"
        first.follow(process.pid)
        assert ask() == "on 0"
        second.follow(process.pid)
        first.detach()
        assert ask() == "on 0"
        second.detach()
        assert ask() == "off 0"
        assert (first.variables["hits"], second.variables["hits"]) == (1, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flags", [[], ["-nostartfiles"]])
def test_a_library_that_is_opened_later(build, load, compile_native, flags):
    constructor = 'static void __attribute__((constructor)) start(void) { __asm__(""); }'
    library = build([MARKS, constructor], "lld", "-shared", "-fPIC", *flags)
    with running(compile_native(OPENER), library) as (process, ask), load(library) as session:
        assert ask() == "ready"
        session.follow(process.pid)
        process.stdin.write(b"\n")
        assert (ask(), session.variables["hits"]) == ("on 0", 1)
        session.detach()
        assert ask() == "off 0"


def test_no_breakpoint_stays_where_only_the_code_is_mapped_twice(build, load, compile_native):
    library = build([MARKS, "char padding[9000] = {1};"], "lld", "-shared", "-fPIC")
    with running(compile_native(OPENER), library) as (process, ask), load(library) as session:
        assert ask() == "ready"
        session.follow(process.pid)
        process.stdin.write(b"\n")
        assert ask() == "on 0"
        session.detach()
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        (code,) = (line.split() for line in lines if " r-xp " in line and str(library) in line)
        offset = session.sites[0].point.file_offset
        with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
            memory.seek(int(code[0].split("-")[0], 16) + offset - int(code[2], 16))
            assert memory.read(1) == Path(library).read_bytes()[offset : offset + 1]


def test_another_build_with_the_same_inode_is_left_alone(build, load):
    # It has the same layout, and a variable with every bit set where the semaphore was.
    other = MARKS.replace('visibility("hidden")))', 'visibility("hidden"))) = 0xffff')
    other = other.replace('app_tick_semaphore ? "on"', 'app_tick_semaphore == 0xffff ? "on"')
    binary = build([MARKS, MAIN], "lld")
    with load(binary) as session:
        build([other, MAIN], "lld")
        with running(binary) as (_, ask):
            assert ask().startswith("on")
            semaphore_flags.lower_all(session._semaphores._semaphores)
            assert ask().startswith("on")


def test_sigkill_lowers_it(build, compile_bpf):
    """Even after a SIGTERM to all of the service, which reaches the watcher too."""
    binary, path = build([MARKS, MAIN], "lld"), compile_bpf(SHARED / "faults/usdt.bpf.c")
    with running(binary) as (process, ask):
        options = ["--attach", f"on_mark={binary}:app:tick", "-p", str(process.pid)]
        with subprocess.Popen([*BPFLOAD, "run", path, *options]) as tracer:
            try:
                eventually(ask, "on 0")
                [watcher] = (
                    pid
                    for pid in processes.descendants(tracer.pid)
                    if b"semaphore_flags" in proc.read(f"/proc/{pid}/cmdline")
                )
                os.kill(watcher, signal.SIGTERM)
            finally:
                tracer.send_signal(signal.SIGKILL)
        eventually(ask, "off 0")


@pytest.mark.also_guest("6.1")
@pytest.mark.slow_on("6.1")
def test_on_one_cpu_the_waiting_process_lets_the_watcher_run(build, compile_bpf, cli):
    binary = build(SHARED / "faults/semaphore.c", "lld")
    cpus = {min(os.sched_getaffinity(0))}
    result = cli(
        *("run", compile_bpf(SHARED / "faults/usdt.bpf.c")),
        *("--attach", f"on_mark={binary}:app:tick", "--", binary),
        preexec_fn=lambda: os.sched_setaffinity(0, cpus),
    )
    assert "enabled=5" in result.stdout


def test_without_its_watcher_a_process_runs_on_and_that_is_told(build, load, capfd):
    binary = build(SHARED / "faults/semaphore.c", "lld")
    with load(binary) as session:
        held = session.hold(["sh", "-c", f"{binary}; {binary}"])
        session._semaphores._watcher.kill()
        held.release()
        assert held.wait() == 0
        with pytest.warns(bpfload.BpfWarning, match="first moments of 2 processes"):
            session.detach()
    assert capfd.readouterr().out == "enabled=0\n" * 2
