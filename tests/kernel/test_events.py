import asyncio
import ctypes
import os
import select
import struct
from itertools import islice

import pytest

import bpfload
from bpfload.kernel.events import inference
from bpfload.kernel.host import cpus
from support import require
from tests.kernel.helpers import in_child

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def plans(compile_bpf):
    return {
        kind: bpfload.plan(compile_bpf("events.bpf.c", f"-D{kind}")) for kind in ("RING", "PERF")
    }


@pytest.fixture(params=["RING", "PERF"])
def session(plans, request):
    with bpfload.load(plans[request.param]) as session:
        yield session


def send(session, numbers):
    for number in numbers:
        session.programs["by_hand"].test_run(context=struct.pack("q", number))


def numbers(events):
    return [event.number for event in events]


@pytest.mark.also_guest("6.1", "6.12", "arm64")
def test_numbered_events_arrive_complete_in_order_and_typed(session, workload):
    reader = session.events()
    session.spawn([workload, "call", "5000"])
    events = list(reader)
    assert numbers(events) == list(range(5000))
    assert events[-1] == {"number": 4999, "negative": -4999, "text": "text"}
    assert (reader.lost, session.wait()) == (0, 0)


def test_an_event_that_is_kept_never_changes(session):
    reader = session.events()
    send(session, range(20))
    session.detach()
    assert numbers([event for event in reader if event.number % 3 == 0]) == list(range(0, 20, 3))


def test_order_holds_across_cpus(session, workload):
    reader = session.events()
    session.spawn([workload, "hop", "300"])
    assert numbers(reader) == list(range(300))


def test_a_loop_that_breaks_off_loses_nothing(session, workload):
    reader = session.events()
    session.spawn([workload, "call", "10"]).wait()
    assert numbers(islice(reader, 3)) == [0, 1, 2] and next(reader).number == 3
    assert numbers(reader) == list(range(4, 10))


@pytest.mark.parametrize("kind", ["RING", "PERF"])
def test_a_one_page_ring_over_many_laps(plans, kind):
    plan = plans[kind]
    if kind == "RING":
        plan = plan._replace(
            maps={**plan.maps, "events": plan.maps["events"]._replace(max_entries=1)}
        )
    with bpfload.load(plan) as session:
        reader = session.events(pages=1)
        for start in range(0, 1000, 20):
            send(session, range(start, start + 20))
            found = [(event.number, event.text) for event in reader.read()]
            assert found == [(n, "text") for n in range(start, start + 20)]


@pytest.mark.also_guest
def test_losses_are_counted_even_at_the_very_end(plans, workload):
    with bpfload.load(plans["PERF"]) as session:
        reader = session.events(pages=1)
        session.spawn([workload, "call", "500"]).wait()
        assert 0 < reader.lost == session.variables["dropped"] == 500 - len(list(reader))
    assert reader.lost > 0


def test_fileno_and_a_run_by_hand(session):
    reader = session.events(type="struct numbered")
    assert not select.select([reader], [], [], 0)[0]
    send(session, [7])
    assert select.select([reader], [], [], 10)[0]
    assert numbers(reader.read()) == [7] and reader.read() == []


def test_asyncio(session, workload):
    async def collect():
        return [event.number async for event in reader]

    reader = session.events()
    session.spawn([workload, "call", "100", "spin", "20", "call", "100"])
    assert asyncio.run(collect()) == list(range(200))


def test_numpy(session, workload):
    require(module="numpy")
    import numpy

    reader = session.events()
    session.spawn([workload, "call", "3000"])
    events = numpy.concatenate(list(reader.arrays()))
    assert events["negative"].tolist() == list(range(0, -3000, -1))
    assert set(events["text"]) == {b"text"}


def test_stream_ticks_and_stops(session):
    reader = session.events()
    send(session, [1])
    first, *ticks = session.stream(duration=0.25, tick=0.05)
    assert first[0] is reader and numbers(first[1]) == [1]
    assert ticks and ticks == [(None, [])] * len(ticks)
    send(session, [2])
    session.detach()
    assert numbers(reader) == [2]


def test_raw_bytes_and_wrong_types(session):
    reader = session.events(type=bytes)
    send(session, [1])
    assert reader.read() == [struct.pack("<qi88s", 1, -1, b"text\0stale")]
    with pytest.raises(bpfload.UsageError, match="has a reader already"):
        session.events()
    reader.close()
    with pytest.raises(bpfload.UsageError, match="try: struct numbered"):
        session.events(type="struct numberd")
    reader = session.events(type="int")
    send(session, [1])
    with pytest.warns(bpfload.BpfWarning, match="is that its type"):
        assert reader.read() == [1]


def test_a_ctypes_structure_serves_where_btf_lacks_the_type(session):
    class Event(ctypes.Structure):
        _pack_ = 1
        _fields_ = (("number", ctypes.c_long), ("negative", ctypes.c_int))

    reader = session.events(type=Event)
    send(session, [3])
    assert [(event.number, event.negative) for event in reader.read()] == [(3, -3)]


def test_a_perf_buffer_that_is_opened_late(plans, workload):
    with bpfload.load(plans["PERF"]) as session:
        session.spawn([workload, "call", "1"]).wait()
        with pytest.warns(bpfload.BpfWarning, match="before"):
            session.events()


def test_a_forked_child_gets_an_error_and_takes_nothing(session):
    def body():
        with pytest.raises(bpfload.BpfError, match="forked"):
            reader.read()

    reader = session.events()
    send(session, [1])
    in_child(body)
    assert numbers(reader.read()) == [1]


def test_an_untyped_number_is_freed_of_perfs_padding(build):
    source = """
    struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(key, int); __type(value, int); }
    out SEC(".maps");
    SEC("raw_tp") int by_hand(long *args) {
        long n = args[0]; return bpf_perf_event_output(args, &out, BPF_F_CURRENT_CPU, &n, 8); }
    """
    with bpfload.load(build(source)) as session:
        reader = session.events()
        send(session, [-1])
        assert reader.read() == [2**64 - 1]


@pytest.mark.parametrize(
    ("declarations", "expected"),
    [
        ("struct a *p;", "struct a"),
        ("struct a *p; struct small *q;", "struct a"),
        ("struct a *p; struct b *q;", "None"),
        ("struct a *p; struct b *unused;", "struct b"),
        ("struct b scratch;", "struct b"),
        ("struct small *unused;", "None"),
    ],
)
def test_a_type_is_inferred_only_if_one_can_be_meant(build, declarations, expected):
    source = f"""
    struct a {{ long x[3]; }}; struct b {{ int y[6]; }}; struct small {{ int z; }}; {declarations}
    struct {{ __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); }} out SEC(".maps");
    SEC("raw_tp") int f(void *ctx) {{
        void *p = bpf_ringbuf_reserve(&out, 24, 0); if (p) bpf_ringbuf_submit(p, 0); return 0; }}
    """
    plan = bpfload.plan(build(source))
    assert str(inference.inferred(plan.spec, "out", inference.sent_sizes(plan))) == expected


def test_possible_cpus_size_the_map_and_online_ones_get_buffers(plans, tmp_path, monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    (tmp_path / "possible").write_text("0-127\n")
    (tmp_path / "online").write_text(f"{cpu}\n")
    monkeypatch.setattr(cpus, "FOLDER", tmp_path)

    def body():
        os.sched_setaffinity(0, {cpu})
        with bpfload.load(plans["PERF"]) as session:
            reader = session.events()
            send(session, [5])
            assert session.maps["events"].spec.max_entries == 128 and numbers(reader.read()) == [5]

    in_child(body)
    assert cpus.parse("0,2,4-5\n") == [0, 2, 4, 5]


@pytest.mark.guest("6.12")
def test_cpu_0_or_1_offline(plans, compile_bpf, workload):
    def set_online(state):
        with open("/sys/devices/system/cpu/cpu1/online", "w") as file:
            file.write(state)

    set_online("0")
    try:
        with bpfload.load(plans["PERF"]) as session:
            reader = session.events()
            session.spawn([workload, "call", "3"])
            assert numbers(reader) == [0, 1, 2]
        with bpfload.load(compile_bpf("maps.bpf.c")) as session:
            session.maps["per_cpu"][0] = [1, 2]
            assert session.maps["per_cpu"][0] == [1, 2]
        with bpfload.load(plans["PERF"]) as session:
            reader = session.events()
            set_online("1")
            with pytest.warns(bpfload.BpfWarning, match="CPU 1 came online"):
                reader.close()
    finally:
        set_online("1")


@pytest.mark.guest("6.12")
def test_a_term_fills_an_array_with_counters(build):
    path = build("""
    struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(key, int); __type(value, int); }
    clocks SEC(".maps");
    long now;
    SEC("raw_tp") int sample(void *ctx) {
        now = bpf_perf_event_read(&clocks, BPF_F_CURRENT_CPU); return 0; }
    """)
    with bpfload.load(f"{path}/map:clocks.event=cpu-clock/") as session:
        assert session.programs["sample"].test_run().value == 0
        assert session.variables["now"] > 0 and session.buffers == []
