"""The objects of Linux 6.12's selftests load as they do by that kernel's own libbpf."""

import subprocess

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support.linux_source import compile_selftest, libbpf, positive_selftests, selftest_module
from tests.planner.libbpf import library
from tests.planner.whole_objects import by_bpfload, by_libbpf, differences

pytestmark = [pytest.mark.guest("6.12"), pytest.mark.filterwarnings("ignore::bpfload.BpfWarning")]

SAMPLE = (
    "bpf_dctcp",  # struct_ops
    "arena_atomics",  # an arena's variables
    "test_btf_map_in_map",  # a table that starts with maps
    "test_prog_array_init",  # and one with programs
    "uprobe_multi_usdt",  # __kconfig externs that no program reads
    "btf_data",  # no program
)


def compare(names, optimisation):
    """The state of each object that libbpf loads, and for some how bpfload's differs."""
    reference, target = library(libbpf(optimisation) / "libbpf.so"), live_target()
    loaded, different = {}, {}
    for name in names:
        path = compile_selftest(name)
        if theirs := by_libbpf(reference, path):
            loaded[name] = theirs
            try:
                different[name] = differences(by_bpfload(path, target, theirs), theirs)
            except bpfload.BpfError as error:
                different[name] = str(error)
    return loaded, {name: how for name, how in different.items() if how}


def test_a_sample():
    loaded, different = compare(SAMPLE, "-O0")
    assert (tuple(loaded), different) == (SAMPLE, {})


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
def test_every_object():
    names = positive_selftests()
    subprocess.run(["insmod", selftest_module()], check=True)
    try:
        loaded, different = compare(names, "-O2")
    finally:
        subprocess.run(["rmmod", "bpf_testmod"], check=False)
    programs = sum(part.startswith("program ") for state in loaded.values() for part in state)
    print(f"libbpf loads {len(loaded)} of {len(names)} objects, with {programs} programs")
    assert different == {}
    assert len(loaded) > 450
