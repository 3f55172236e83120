"""Ring buffer drops, against what the programs themselves were told by the kernel."""

import re
import select
import sys
import threading

import pytest

import bpfload
from support import CHECKOUT

pytestmark = pytest.mark.root

WAYS = ["reserves", "outputs", "by_dynptr", "calls", "jumps_away", "looks_up"]
# One run sends more than the ring holds, so nobody can read in time.
FLOOD = r"""
struct event { long number; } *unused_event;
struct ring { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); }
	busy SEC(".maps"), quiet SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_HASH_OF_MAPS); __uint(max_entries, 2); __type(key, int);
	__array(values, struct ring); } rings SEC(".maps") = {.values = {&busy, &quiet}};
long failed;
SEC("raw_tp/sched_process_exit") int flood(void *ctx)
{
	int key = 0;
	void *ring = bpf_map_lookup_elem(&rings, &key);
	struct event *held = ring ? bpf_ringbuf_reserve(ring, sizeof(*held), 0) : 0;

	if (!held)
		return 0;
	for (long n = 0; n < 1000; n++) {
		struct event event = {n};
		failed -= bpf_ringbuf_output(ring, &event, sizeof(event), 0) >> 63;
	}
	bpf_ringbuf_discard(held, 0);
	return 0;
}
"""
SENDER = r"""
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 14); } out SEC(".maps");
__u64 number;
SEC("raw_tp") int send(void *ctx)
{
	__u64 *event = bpf_ringbuf_reserve(&out, 1000, 0);

	if (!event)
		return 1;
	*event = number++;
	if (*event % 7)
		bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP * (*event % 5 == 0));
	else
		bpf_ringbuf_discard(event, 0);
	return 0;
}
"""
OPENER = r"""
#include <fcntl.h>
#include <unistd.h>
int main(void) { for (int i = 0; i < 100000; i++) close(open("/dev/null", O_RDONLY)); }
"""


@pytest.mark.also_guest("6.1")
@pytest.mark.filterwarnings("error::bpfload.BpfWarning")
def test_each_ring_counts_what_the_programs_failed_to_send(compile_bpf):
    with bpfload.load(compile_bpf("drops.bpf.c")) as session:
        made = session.maps["rings"].create(2)
        readers = [session.events(ring, "struct event") for ring in ("first", "second", made)]
        for way in WAYS:
            before = sum(session.variables["failed"])
            for _ in range(200):
                session.programs[way].test_run()
            assert sum(session.variables["failed"]) > before, way
            assert [reader.lost for reader in readers] == session.variables["failed"], way
        failed = session.variables["failed"]
        assert {event.number for event in readers[2].read()} == {2}
        assert sorted(session.maps) == [".bss", "first", "jumps", "rings", "second"]
    assert [reader.lost for reader in readers] == failed


def test_run_reports_the_number_lost(cli, build, tmp_path):
    rows = cli("run", "--json", build(FLOOD), "--", "true").rows()
    (failed,) = (row["value"] for row in rows if row.get("name") == "failed")
    numbers = [row["value"]["number"] for row in rows if row["kind"] == "event"]
    assert numbers == list(range(1000 - failed))
    lost = [row for row in rows if row["kind"] == "lost"]
    assert ({row["map"] for row in lost}, sum(row["count"] for row in lost)) == ({"busy"}, failed)

    text = cli("run", build(FLOOD), "-o", tmp_path / "out", "--", "true")
    assert f"[{failed} events of busy lost]" in (tmp_path / "out").read_text()
    assert f"{failed} events of busy were lost" in text.stderr
    (remedy,) = re.findall(r"--map-size \S+\d", text.stderr)
    assert "lost" not in cli("run", build(FLOOD), *remedy.split(), "--", "true").stderr


@pytest.mark.guest("6.1")  # newer kernels can give each function a stack of its own
def test_a_program_with_no_stack_to_spare_still_loads(build):
    source = r"""
    struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); }
        one SEC(".maps"), two SEC(".maps");
    static __noinline long send(void *ring, void *data)
    {
        long copy[4] = {*(long *)data};

        return bpf_ringbuf_output(ring, copy, sizeof(copy), 0);
    }
    SEC("raw_tp") int deep(void *ctx)
    {
        long data[58];

        bpf_get_current_comm(data, sizeof(data));
        return send(&one, data) + send(&two, data) + 5;
    }
    """
    with pytest.warns(bpfload.BpfWarning, match="deep drops .* cannot be counted"):
        session = bpfload.load(build(source))
    with session:
        assert session.programs["deep"].test_run().value == 5


def test_explain_shows_the_counter(cli):
    assert "-- drop counter" in cli("explain", CHECKOUT / "examples/opens.bpf.c").stdout


def test_reading_ahead_keeps_every_event_in_order(build):
    with bpfload.load(build(SENDER)) as session:
        reader, send, numbers = session.events(type=bytes), session.programs["send"], []
        reader.read_ahead()
        for _ in range(3):  # each round is 100 times the ring, and together they lap the spool
            for _ in range(1700):
                while send.test_run().value:  # until the thread has made room
                    select.select([], [], [], 0.0001)
            assert select.select([reader], [], [], 0)[0]
            while batch := reader.read():
                numbers += [int.from_bytes(event[:8], sys.byteorder) for event in batch]
        assert numbers == [n for n in range(5100) if n % 7]


def test_a_reader_and_its_relay_share_a_large_ring(build):
    """The reader takes from the ring itself until it falls behind, and then from the spool."""
    source = r"""
    struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 2 << 20); } ring SEC(".maps");
    long sent;
    SEC("socket") int send(void *ctx)
    {
        long *event = bpf_ringbuf_reserve(&ring, 2000, 0);

        if (event) {
            event[0] = event[249] = sent++;
            bpf_ringbuf_submit(event, 0);
        }
        return 0;
    }
    """
    with bpfload.load(build(source)) as session:
        reader, send, numbers = session.events(type=bytes), session.programs["send"], []
        reader.read_ahead()

        def flood():
            while session.variables["sent"] < 50000:
                send.test_run(bytes(64), repeat=500)

        (sender := threading.Thread(target=flood)).start()
        while sender.is_alive() or reader.pending():
            for event in reader.read():
                assert event[:8] == event[-8:]
                numbers.append(int.from_bytes(event[:8], sys.byteorder))
        assert numbers == list(range(session.variables["sent"]))


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_the_example_loses_nothing(cli, compile_native, tmp_path, form):
    example, rows = CHECKOUT / "examples/opens.bpf.c", tmp_path / "rows"
    assert not cli("run", example, *form, "-o", rows, "--", compile_native(OPENER)).stderr
    assert rows.read_text().count("/dev/null") == 100000
