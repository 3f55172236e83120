"""Pins outlive the release that made them, so their names and shapes must never change."""

import os
import struct
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.runtime import mapfile
from tests.kernel.helpers import NEW_MOUNTS, bpftool, in_child, mount

pytestmark = pytest.mark.root

KEPT = """
#define MAP(name, kind, entries, ...) struct { __uint(type, BPF_MAP_TYPE_##kind); \\
    __uint(max_entries, entries); __VA_ARGS__; } name SEC(".maps")
#define INTS __type(key, int); __type(value, int)
MAP(a_name_longer_than_the_kernels, HASH, 5, INTS; __uint(map_flags, BPF_F_NO_PREALLOC));
MAP(per_cpu, PERCPU_ARRAY, 2, INTS);
MAP(devices, DEVMAP, 3, INTS);
MAP(unpinned_ring, RINGBUF, 4096);
MAP(shared_ring, RINGBUF, 5000, __uint(pinning, LIBBPF_PIN_BY_NAME));
MAP(shared, ARRAY, 7, INTS; __uint(pinning, LIBBPF_PIN_BY_NAME));
const volatile int step = 1;
long hits;
SEC("raw_tp/sched_process_exit") int count(void *ctx) { hits += step; return 0; }
"""
RING_SIZE = max(8192, os.sysconf("SC_PAGESIZE"))
# What the first release pins for KEPT: type, key size, value size, entries and flags.
RELEASED = {
    "a_name_longer_than_the_kernels": ("hash", 4, 4, 5, 1),
    "per_cpu": ("percpu_array", 4, 4, 2, 0),
    "devices": ("devmap", 4, 4, 3, 0),
    "shared_ring": ("ringbuf", 0, 0, RING_SIZE, 0),
    "shared": ("array", 4, 4, 7, 0),
}


@pytest.fixture(scope="module")
def plan(compile_bpf):
    return bpfload.plan(compile_bpf("maps.bpf.c"), constants={"factor": 3})


@pytest.fixture(scope="module")
def kept(build):
    return bpfload.plan(build(KEPT))


def run(session, name, *arguments):
    context = struct.pack(f"{len(arguments)}q", *arguments)
    return session.programs[name].test_run(context=context).value


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".debug")
    return {str(path.relative_to(folder)) for path in found}


def pinned_id(path):
    return bpftool("map", "show", "pinned", path)["id"]


def test_the_first_releases_maps_are_reused(kept, tmp_path):
    def body():
        mount("bpf", tmp_path)
        for name, shape in RELEASED.items():
            words = zip(("type", "key", "value", "entries", "flags"), shape, strict=True)
            bpftool("map", "create", tmp_path / name, "name", "old", *sum(words, ()))
        entry = ("key", 1, 0, 0, 0, "value", 9, 0, 0, 0)
        bpftool("map", "update", "pinned", tmp_path / "shared", *entry)
        with bpfload.load(kept, pin=tmp_path) as session:
            ids = {name: session.maps[name].id for name in RELEASED}
            assert ids == {name: pinned_id(tmp_path / name) for name in RELEASED}
            assert session.maps["shared"][1] == 9
        assert files_in(tmp_path) == set(RELEASED)

    in_child(body, NEW_MOUNTS)


def test_where_pins_by_name_and_a_whole_session_lie(kept, tmp_path):
    def body():
        mount("bpf", "/sys/fs/bpf")
        mount("bpf", tmp_path)
        with bpfload.load(kept) as session:
            session.spawn(["true"]).wait()
            session.pin(tmp_path)
            assert pinned_id("/sys/fs/bpf/shared") == session.maps["shared"].id
            assert pinned_id(tmp_path / "maps/_bss") == session.maps[".bss"].id
            link = bpftool("link", "show", "pinned", tmp_path / "links/0")
            assert link["prog_id"] == session.programs["count"].id
        assert files_in(Path("/sys/fs/bpf")) == {"shared", "shared_ring"}
        maps = {f"maps/{name}" for name in (*RELEASED, "unpinned_ring", "_bss", "_rodata")}
        assert {name for name in files_in(tmp_path) if not name.startswith("links/")} == maps

    in_child(body, NEW_MOUNTS)


def test_two_runs_that_pin_at_once_share_the_map(kept, tmp_path, monkeypatch):
    def create_after_the_other_run(*arguments):
        monkeypatch.undo()
        bpfload.load(kept, pin=tmp_path / "new").close()
        return mapfile.create(*arguments)

    def body():
        mount("bpf", tmp_path)
        monkeypatch.setattr(mapfile, "create", create_after_the_other_run)
        with bpfload.load(kept, pin=tmp_path / "new") as session:
            for name in RELEASED:
                assert session.maps[name].id == pinned_id(tmp_path / "new" / name)

    in_child(body, NEW_MOUNTS)


def test_pin_and_reopen(plan, tmp_path):
    def body():
        mount("bpf", tmp_path)
        folder = tmp_path / "a" / "b"
        with bpfload.load(plan, pin=folder) as session:
            run(session, "record", 7, 1)
            session.maps["jumps"][2] = "landing"
        with bpfload.open_map(folder / "table") as table:
            assert table[{"pid": 7, "name": "abc"}].sum == 103
        with bpfload.load(plan, pin=folder) as session:
            assert len(session.maps["table"]) == 1 and run(session, "jump") == 42
        (folder / "table").unlink()
        smaller = plan._replace(
            maps={**plan.maps, "large": plan.maps["large"]._replace(max_entries=1)}
        )
        with pytest.raises(bpfload.UsageError, match="max_entries is 200000"):
            bpfload.load(smaller, pin=folder)
        assert not (folder / "table").exists()

    in_child(body, NEW_MOUNTS)


def test_pinning_outside_bpffs(plan, tmp_path):
    with pytest.raises(bpfload.KernelError, match="not in a BPF file system"):
        bpfload.load(plan, pin=tmp_path / "new")
    assert not list(tmp_path.iterdir())
