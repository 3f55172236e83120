import os
import signal
import struct

import pytest

import bpfload
from bpfload.kernel.host import cpus
from tests.kernel.helpers import bpftool, fdinfo, in_child

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def plan(compile_bpf):
    return bpfload.plan(compile_bpf("maps.bpf.c"), constants={"factor": 3})


@pytest.fixture
def session(plan):
    with bpfload.load(plan) as session:
        yield session


def run(session, name, *arguments):
    context = struct.pack(f"{len(arguments)}q", *arguments)
    return session.programs[name].test_run(context=context).value


@pytest.mark.also_guest
def test_a_program_and_python_share_maps_and_variables(session):
    session.variables["offset"] = -1
    assert run(session, "record", 7, -5) == 0
    [(key, value)] = session.maps["table"].items()
    assert (key.pid, key.name, value.sum, value.count) == (7, "abc", -16, 1)
    assert session.maps["table"][key] == session.maps["table"][7, "abc"] == value
    assert session.variables["seen"] == {"sum": -16, "count": 1}
    assert session.variables["factor"] == 3
    assert session.maps["queue"].drain() == [-5]


def test_bpftool_sees_what_python_stored(session):
    table = session.maps["table"]
    table[{"pid": 1, "name": "x"}] = {"sum": -2, "count": 3}
    [entry] = bpftool("map", "dump", "id", table.id)
    assert entry["formatted"] == {"key": {"pid": 1, "name": "x"}, "value": {"sum": -2, "count": 3}}
    assert (
        bpftool("prog", "show", "id", session.programs["jump"].id)["tag"]
        == session.programs["jump"].tag
    )


def test_mapping_protocol(session):
    large = session.maps["large"]
    assert not large and large.get(1) is None
    large[1] = 10
    assert large.insert(2, 20) and not large.insert(2, 21)
    assert 2 in large and len(large) == 2 and sorted(large.values()) == [10, 20]
    assert large.pop(1) == 10
    with pytest.raises(KeyError):
        del large[1]
    with pytest.raises(bpfload.UsageError, match="key of map 'large': -1 is out of range"):
        large[-1] = 0


def test_batches_cover_a_large_map(session):
    large, entries = session.maps["large"], {n: -n for n in range(100_000)}
    large.update(entries)
    assert dict(large.items()) == entries
    assert dict(large.drain()) == entries and not large


def test_a_full_map(session):
    with pytest.raises(bpfload.KernelError, match="only 4 entries"):
        session.maps["table"].update({(n, ""): {} for n in range(5)})


def test_arrays_clear_to_zero(session):
    array = session.maps["array"]
    array.update({1: -1, 3: 3})
    del array[3]
    assert list(array.values()) == [0, -1, 0, 0] and list(array.nonzero_items()) == [(1, -1)]
    array.clear()
    assert list(array.values()) == [0] * 4 and 4 not in array


def test_per_cpu_values_are_padded_and_one_for_each_possible_cpu(session):
    def body():
        per_cpu, cpu = session.maps["per_cpu"], max(os.sched_getaffinity(0))
        expected = [-n for n in cpus.possible()]
        per_cpu[1] = expected
        os.sched_setaffinity(0, {cpu})
        run(session, "record", 0, 50)
        expected[cpu] += 50
        assert per_cpu[1] == dict(per_cpu.items())[1] == expected
        with pytest.raises(bpfload.UsageError, match="each possible CPU"):
            per_cpu[0] = 1

    in_child(body)


def test_other_kinds(session):
    maps = session.maps
    for name in ("queue", "stack"):
        for value in (1, -2):
            maps[name].push(value)
    assert (maps["queue"].peek(), maps["queue"].pop(), maps["queue"].pop()) == (1, 1, -2)
    assert maps["stack"].drain() == [-2, 1]
    with pytest.raises(IndexError):
        maps["stack"].pop()
    maps["bloom"].add(5)
    assert 5 in maps["bloom"] and not all(n in maps["bloom"] for n in range(6, 20))
    maps["routes"][8, b"\x0a\0\0\0"] = 1
    assert maps["routes"][32, b"\x0a\1\2\3"] == 1
    assert [key.length for key in maps["routes"]] == [8]
    maps["untyped"][1] = b"abc"
    assert dict(maps["untyped"]) == {1: b"abc"}
    with pytest.raises(bpfload.UsageError, match="cannot be listed"):
        list(maps["ring"])


def test_libbpfs_adjustments(session):
    def entries(name):
        return int(fdinfo(session.maps[name].fileno())["max_entries"])

    assert entries("ring") == 131072
    assert entries("output") == len(cpus.possible())
    assert "btf_id" not in bpftool("map", "show", "id", session.maps["odd_key"].id)
    assert list(session.maps["odd_key"].items()) == [({"n": 0}, 0)]


def test_maps_of_maps(session):
    outer = session.maps["outer"]
    session.maps["first"][0] = 11
    outer.create(2)[0] = 22
    assert [run(session, "nested", key) for key in (1, 2, 3)] == [11, 22, 99]
    assert {key: inner[0] for key, inner in outer.items()} == {1: 11, 2: 22}
    del outer[2]
    assert run(session, "nested", 2) == 99
    with pytest.raises(bpfload.KernelError, match="differs from the shape"):
        outer[3] = session.maps["large"]


def test_tail_call_slots(session):
    jumps = session.maps["jumps"]
    assert run(session, "jump") == 1
    jumps[2] = "landing"
    assert run(session, "jump") == 42 and dict(jumps) == {2: session.programs["landing"].id}
    del jumps[2]
    assert run(session, "jump") == 1
    with pytest.raises(bpfload.KernelError, match="differs in type"):
        jumps[2] = session.programs["lock"]


def test_a_packet_goes_in_and_comes_out(session):
    result = session.programs["lock"].test_run(bytes(20), repeat=3)
    assert (result.value, result.data) == (20, b"!" + bytes(19))
    assert session.maps["locks"][0].count == 3


def test_constants_are_frozen(session):
    with pytest.raises(bpfload.UsageError, match="constants="):
        session.variables["factor"] = 2
    with pytest.raises(bpfload.KernelError, match="holds constants"):
        session.maps[".rodata"][0] = {"factor": 2}
    with pytest.raises(bpfload.UsageError, match="try: offset"):
        session.variables["ofset"]
    assert "ofset" not in session.variables


def test_stack_traces(build, compile_native):
    program = compile_native("workload.c", "-pthread", "-O0", "-no-pie")
    source = f"""
    struct {{ __uint(type, BPF_MAP_TYPE_STACK_TRACE); __uint(max_entries, 8);
              __uint(key_size, 4); __uint(value_size, 8 * 32); }} stacks SEC(".maps");
    long id, ip;
    SEC("uprobe/{program}:work") int f(struct pt_regs *ctx) {{
        ip = PT_REGS_IP(ctx); id = bpf_get_stackid(ctx, &stacks, BPF_F_USER_STACK); return 0; }}
    """
    with bpfload.load(build(source)) as session:
        session.spawn([program, "call", "1"], inherit=False).wait()
        stacks, variables = session.maps["stacks"], session.variables
        stack = stacks[variables["id"]]
        assert stack[0] == variables["ip"] and 1 < len(stack) < 32 and all(stack)
        assert dict(stacks.items()) == {variables["id"]: stack} and -14 not in stacks


def test_variables_beside_a_lock_can_be_read(build):
    source = """
    struct bpf_spin_lock lock; long hits;
    SEC("tc") int f(void *ctx) { hits++; return 0; }
    """
    with bpfload.load(build(source)) as session:
        session.programs["f"].test_run(bytes(20), repeat=3)
        assert session.variables["hits"] == 3
        with pytest.raises(bpfload.KernelError, match="a section of its own"):
            session.variables["hits"] = 0


def test_a_test_run_that_a_signal_cuts_short_is_not_begun_again(counter):
    path = counter("tc")

    def body():
        signal.signal(signal.SIGALRM, lambda *_: None)
        with bpfload.load(path) as session:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with pytest.raises(bpfload.KernelError, match="a signal came"):
                session.programs["count"].test_run(bytes(20), repeat=100_000_000)
            assert session.variables["hits"] < 100_000_000

    in_child(body)
