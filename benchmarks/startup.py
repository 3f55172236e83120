"""Start, load a small CO-RE object, attach, run a command that makes one call, and exit."""

import subprocess

from benchmarks.harness import (
    BPFLOAD,
    HERE,
    SYSTEM_PYTHON,
    Contestant,
    Goal,
    Row,
    call,
    compile_bpf,
    compile_native,
)
from benchmarks.peers import bcc_environment, linked_to_libbpf, mount_tracing

ASK_ONCE = "#include <sys/resource.h>\nint main(void) { getpriority(0, 0); return 0; }\n"
BPFTRACE = """
tracepoint:syscalls:sys_enter_getpriority /curtask->comm == "ask_once"/ { @calls = count(); }
"""
BCC = """
BPF_ARRAY(calls, u64, 1);
TRACEPOINT_PROBE(syscalls, sys_enter_getpriority) {
    char name[16];
    bpf_get_current_comm(name, sizeof(name));
    if (*(u64 *)name == 0x65636e6f5f6b7361) /* "ask_once" */
        calls.atomic_increment(0);
    return 1;
}
"""


def with_bcc(command):
    from bcc import BPF

    program = BPF(text=BCC)
    subprocess.run([command], check=True)
    print(f"calls = {program['calls'][0].value}")


def rows(scale, scratch):
    command = compile_native(ASK_ONCE, name="ask_once")
    counters = "".join(f"COUNTER(count_{number})\n" for number in range(scale))
    program = compile_bpf((HERE / "inputs/startup.bpf.c").read_text() + counters)
    libbpf = linked_to_libbpf("inputs/with_libbpf.c")

    def counted(outcome):
        assert outcome.stdout.split()[-1] == str(scale), outcome

    mount_tracing()
    headers = bcc_environment(scratch)
    commands = {
        "bpfload": [BPFLOAD, "run", program, "--", command],
        "libbpf": [libbpf, "run", program, command],
        "bpftrace": ["bpftrace", "-e", BPFTRACE, "-c", command],
        "bcc": call(with_bcc, command, python=SYSTEM_PYTHON),
    }
    yield Row(
        "Start, load a small CO-RE object, attach, exit",
        [
            Contestant(name, words, counted, environment=headers if name == "bcc" else {})
            for name, words in commands.items()
        ],
        [
            Goal("wall", "bpftrace", 0.6),
            Goal("cpu", "bpftrace", 0.75),
            Goal("memory", "bpftrace", 0.4),
        ],
        turns=9,
    )
