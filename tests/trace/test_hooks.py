"""A few chosen calls are hooked at their own functions, where the kernel has fentry."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

import bpfload
from bpfload.formats.abi import syscalls
from bpfload.formats.btf.table import Btf
from bpfload.formats.elf.file import ElfFile
from bpfload.kernel.host.target import LiveTarget, live_target
from bpfload.trace import setup
from bpfload.trace.events import Syscall
from bpfload.trace.functions import CallFunction, CallFunctions, call_functions
from bpfload.trace.rules import ABI_SLOTS
from support import kernel, require
from tests.trace.helpers import calls_in, hooked_tracepoints, only, scenes

X86 = os.uname().machine == "x86_64"
in_every_guest = pytest.mark.guest("6.1", "6.12", "arm64")


def traced(argv, calls, **options):
    with bpfload.Tracer(calls, **options) as tracer:
        tracer.spawn(argv)
        return hooked_tracepoints(), list(tracer.events())


def told(event):
    """What two runs of a program have in common."""
    if not isinstance(event, Syscall):
        return type(event), getattr(event, "name", None)
    texts = {name: v for name, v in event.args.items() if isinstance(v, str | bytes | list)}
    result = event.ret is None or event.errno or (event.name == "read" and event.ret)
    return event.name, texts, result, event.duration_ns is None


@in_every_guest
@pytest.mark.slow_on("6.1")
def test_the_functions_see_what_the_tracepoints_see(program):
    names = ["signals", "refused", "untouched_exec"]
    if X86 and subprocess.run([program, "int80"]).returncode == 0:
        names.insert(0, "int80")
    chosen = ["getpriority", "read", "chdir", "execve", "exit_group", "rt_sigreturn", "getpid"]
    hooked, events = traced([program, *names], chosen)
    assert not hooked
    scene = scenes(events, names)
    refused = only(scene["refused"], "chdir")
    assert (refused.args["filename"], refused.errno) == ("forbidden", "EACCES")
    assert "int80" not in names or only(scene["int80"], "read").args["buf"] == b"thirty-two"
    assert only(scene["untouched_exec"], "execve").args["argv"] == ["/bin/true", "second"]
    assert len(calls_in(scene["signals"], "getpid", "rt_sigreturn")) == 2
    hooked, everything = traced([program, *names], ())
    assert hooked == {"sys_enter", "sys_exit"}
    expected = [e for e in everything if not isinstance(e, Syscall) or e.name in chosen]
    assert list(map(told, events)) == list(map(told, expected))


@pytest.mark.slow
@in_every_guest
def test_a_summary_paths_and_stacks_at_the_functions(program):
    with bpfload.Tracer("getpgid", events=False, summary=True) as tracer:
        tracer.spawn([program, "threads"]).wait()
        assert not hooked_tracepoints()
        assert [(row.calls, row.timed) for row in tracer.summary()] == [(100, 100)] * 3
    hooked, events = traced([program, "aio"], "memfd_create", fd_paths=True, stacks=True)
    call = only(events, "memfd_create")
    assert (hooked, call.paths["ret"]) == (set(), "/memfd:aio (deleted)")
    assert "main" in [frame["symbol"] for frame in call.stack]


@pytest.mark.slow
@in_every_guest
@pytest.mark.parametrize(("calls", "is_inside"), [("getsid", False), ("getsid,read", True)])
def test_a_process_that_is_inside_a_chosen_call_needs_the_tracepoints(program, calls, is_inside):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "serve"], **pipes) as server, bpfload.Tracer(calls) as tracer:
        for tid in [int(server.stdout.readline()) for _ in range(2)]:
            while "pipe_read" not in Path(f"/proc/{tid}/wchan").read_text():
                time.sleep(0.01)
        tracer.follow(server.pid)
        assert bool(hooked_tracepoints()) == is_inside
        server.communicate(b"\7")
        events = list(tracer)
    assert only(events, "getsid").args["pid"] == 7
    assert [call.ret for call in calls_in(events, "read") if call.ret] == [1] * is_inside


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_the_tracepoints_take_over_from_a_refused_function_and_agree_under_ptrace(
    program, monkeypatch
):
    # strace turns the call into none at all, and afterwards gives it a result.
    argv = [require("strace"), "-o", os.devnull, "-e", "inject=getpriority:retval=5:when=2"]
    argv += [program, "nap", "nap", "nap"]
    hooked, at_functions = traced(argv, "getpriority")
    assert not hooked
    chosen = CallFunctions.of
    monkeypatch.setattr(
        CallFunctions, "of", lambda *given: [*chosen(*given), CallFunction("no function", 1)]
    )
    hooked, at_tracepoints = traced(argv, "getpriority")
    assert hooked == {"sys_enter", "sys_exit"}
    for events in (at_functions, at_tracepoints):
        assert [(c.args["who"], c.errno) for c in calls_in(events)] == [
            (1, "EINVAL"),
            (3, "EINVAL"),
        ]


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_with_ftrace_off_the_tracepoints_serve_and_a_probe_tells_of_its_gap(program):
    switch = Path("/proc/sys/kernel/ftrace_enabled")
    assert not traced([program, "nap"], "getpriority")[0]
    switch.write_text("0")
    try:
        assert only(traced([program, "nap"], "getpriority")[1], "getpriority").errno == "EINVAL"
        with (
            pytest.warns(bpfload.BpfWarning, match="ftrace_enabled is 0"),
            bpfload.probe("__x64_sys_getpriority") as query,
        ):
            query.spawn([program, "nap"])
            assert not list(query)
    finally:
        switch.write_text("1")


@pytest.mark.root
@pytest.mark.parametrize("is_optimised", [False, True])
def test_no_function_is_trusted_after_link_time_optimisation(monkeypatch, is_optimised):
    config = {"CONFIG_LTO" if is_optimised else "CONFIG_LTO_NONE": "y"}
    monkeypatch.setattr(LiveTarget, "config", lambda _: config)
    monkeypatch.setattr(LiveTarget, "fexit_frames", lambda _: 1)
    assert bool(setup._call_functions(live_target()).by_slot) != is_optimised


@pytest.mark.slow
@pytest.mark.parametrize("name", ["6.1", "6.12"])
def test_each_call_is_hooked_at_the_address_that_the_kernels_table_names(name):
    vmlinux = kernel(name).vmlinux
    listing = subprocess.check_output([require("nm"), vmlinux], text=True)
    addresses = {symbol: at for at, symbol in re.findall(r"^(\w+) [tTW] (\w+)$", listing, re.M)}
    elf = ElfFile.open(str(vmlinux))
    found = call_functions(("x86_64", "i386"), Btf(elf.contents(elf.section(".BTF"))))
    compared = 0
    for first, bits, prefix in ((0, 64, "__x64_"), (ABI_SLOTS, 32, "__ia32_")):
        table = kernel(name).headers / f"arch/x86/include/generated/asm/syscalls_{bits}.h"
        for number, entry in re.findall(r"\((\d+), (?:\w+, )?(\w+)\)", table.read_text()):
            if functions := found.by_slot.get(first + int(number)):
                hooked = [addresses[function.name] for function in functions]
                assert hooked.count(addresses[prefix + entry]) == 1, entry
                compared += 1
    assert compared > 700
    assert len(found.of([syscalls.numbers("x86_64")["getpid"], ABI_SLOTS + 20])) == 1
