"""Typed events into Python. A test run of the program produces them, off the clock."""

import ctypes
import os
import struct
import time

from benchmarks.harness import SYSTEM_PYTHON, Contestant, Goal, Row, call, compile_bpf, timed
from benchmarks.peers import bcc_environment

BURST = 250_000  # fits in the ring
RATE, PACED_BURST = 1_000_000, 1000
BCC_SOURCE = """
struct event { u64 number; u32 pid, cpu; u64 extra; };
BPF_RINGBUF_OUTPUT(events, 4096);
BPF_ARRAY(sent, u64, 1);
int send(void *ctx) {
    int zero = 0;
    u64 *count = sent.lookup(&zero);
    if (!count)
        return 0;
    struct event event = {(*count)++};
    events.ringbuf_output(&event, sizeof(event), 0);
    return 0;
}
"""


def produce(program_fd, count):
    """BPF_PROG_TEST_RUN, made by hand, as bcc has no call for it."""
    packet = ctypes.create_string_buffer(64)
    attr = struct.pack("IIIIQQI", program_fd, 0, 64, 0, ctypes.addressof(packet), 0, count)
    number = {"x86_64": 321, "aarch64": 280}[os.uname().machine]
    assert ctypes.CDLL(None).syscall(number, 10, ctypes.create_string_buffer(attr, 80), 80) == 0


def with_loop(path, bursts):
    import bpfload

    total = 0
    with bpfload.load(path) as session:
        events = session.events()
        session.detach()  # so that each loop ends when the ring is empty
        for _ in range(bursts):
            produce(session.programs["send"].fd, BURST)
            with timed():
                for event in events:
                    total += event.number
    return total


def with_numpy(path, bursts):
    import bpfload

    total = 0
    with bpfload.load(path) as session:
        events = session.events()
        events.read_array()  # imports NumPy
        session.detach()
        for _ in range(bursts):
            produce(session.programs["send"].fd, BURST)
            with timed():
                for array in events.arrays():
                    total += int(array["number"].sum())
    return total


def with_bcc(bursts):
    from bcc import BPF

    def add(context, data, size):
        nonlocal total
        total += events.event(data).number

    total, module = 0, BPF(text=BCC_SOURCE)
    program, events = module.load_func("send", BPF.SCHED_CLS), module["events"]
    events.open_ring_buffer(add)
    for _ in range(bursts):
        produce(program.fd, BURST)
        with timed():
            module.ring_buffer_consume()
    return total


def at_a_steady_rate(path, count):
    """Another process produces RATE events a second into a ring of 4 MiB."""
    import bpfload

    with bpfload.load(path, map_sizes={"events": 1 << 22}) as session:
        events, start = session.events(), time.monotonic()
        if not (producer := os.fork()):
            for done in range(0, count, PACED_BURST):
                time.sleep(max(0, start + done / RATE - time.monotonic()))
                produce(session.programs["send"].fd, PACED_BURST)
            os._exit(0)
        session.follow(producer)
        with timed():
            received = sum(event.number >= 0 for event in events)
        rate = count / (time.monotonic() - start)
        os.waitpid(producer, 0)
        assert received + session.variables["dropped"] == count
        return {"lost": count - received, "M/s": rate / 1e6}


def rows(scale, scratch):
    headers = bcc_environment(scratch)
    path, bursts = compile_bpf("inputs/events.bpf.c"), 4 * scale
    count = bursts * BURST

    def summed_all(outcome):
        assert outcome.answer == count * (count - 1) // 2

    def kept_pace(outcome):
        assert outcome.answer["M/s"] > 0.9 * RATE / 1e6, "the producer fell behind"
        return outcome.answer

    yield Row(
        f"Read one field of {count:,} events",
        [
            Contestant("bpfload", call(with_loop, path, bursts), summed_all),
            Contestant("bpfload, NumPy", call(with_numpy, path, bursts), summed_all),
            Contestant(
                "bcc", call(with_bcc, bursts, python=SYSTEM_PYTHON), summed_all, environment=headers
            ),
        ],
        [Goal("cpu", "bcc", 1 / 10), Goal("cpu", "bcc", 1 / 50, "bpfload, NumPy")],
        turns=3,
        warm_up=False,
    )
    yield Row(
        f"Keep up with {2 * count:,} events at a million a second",
        [Contestant("bpfload", call(at_a_steady_rate, path, 2 * count), kept_pace)],
        [Goal("lost", None, 0)],
        turns=3,
        warm_up=False,
    )
