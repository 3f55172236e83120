"""The objects that the kernel's selftests link, against the linker and loader of its libbpf."""

import ctypes

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support.linux_source import compile_selftest, libbpf
from tests.objects.test_static_linking import types_of
from tests.planner.libbpf import library
from tests.planner.whole_objects import by_bpfload, by_libbpf, differences

pytestmark = [pytest.mark.root, pytest.mark.slow, pytest.mark.guest("6.12")]
GROUPS = (
    "test_static_linked1 test_static_linked2",
    "linked_funcs1 linked_funcs2",
    "linked_vars1 linked_vars2",
    "linked_maps1 linked_maps2",
    "test_subskeleton_lib2 test_subskeleton_lib test_subskeleton",
    "test_usdt test_usdt_multispec",
)


def link_by(reference, parts, path):
    reference.bpf_linker__new.restype = ctypes.c_void_p
    linker = ctypes.c_void_p(reference.bpf_linker__new(bytes(path), None))
    try:
        for part in parts:
            assert reference.bpf_linker__add_file(linker, bytes(part), None) == 0
        assert reference.bpf_linker__finalize(linker) == 0
    finally:
        reference.bpf_linker__free(linker)


@pytest.mark.parametrize("names", GROUPS)
def test_both_links_load_alike(names, tmp_path):
    reference = library(libbpf() / "libbpf.so")
    parts = [compile_selftest(name) for name in names.split()]
    ours, theirs = tmp_path / "ours.o", tmp_path / "theirs.o"
    ours.write_bytes(bpfload.link(parts))
    # Twice, as their Makefile does: the first pass gives a wrong offset to what was first extern.
    link_by(reference, parts, tmp_path / "once.o")
    link_by(reference, [tmp_path / "once.o"], theirs)
    assert types_of(ours) == types_of(theirs)
    assert (expected := by_libbpf(reference, theirs))
    assert not differences(by_libbpf(reference, ours), expected)
    assert not differences(by_bpfload(ours, live_target(), expected), expected)
