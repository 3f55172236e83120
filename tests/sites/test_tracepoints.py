"""Tracepoints in definitions. hooks.c knows what it passes, and tracefs what the fields are."""

import os
import re
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import unavailable
from tests.sites.hooks import hooks_program

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def program():
    return hooks_program("gcc -O2 -static")


def hits(cli, program, task, *definitions):
    result = cli("probe", "--json", *definitions, "--", program, task)
    return result, [(row["probe"].rpartition(":")[2], row["args"]) for row in result.rows("hit")]


@pytest.mark.also_guest("6.1")
def test_a_system_calls_arguments_have_their_types(cli, program):
    _, found = hits(
        cli, program, "calls", "syscalls:sys_enter_openat $params", "syscalls:sys_exit_openat ret",
        "syscalls:sys_enter_write buf[2] count", "syscalls:sys_enter_nanosleep rqtp->tv_nsec",
        'syscalls:sys_enter_execve argv[1] if filename ~ "/no/*"',
    )  # fmt: skip
    _, opened = found.pop(0)
    assert (opened["dfd"], opened["filename"], opened["mode"]) == (-100, "/no/such/file", 0o640)
    assert [args for _, args in found] == [
        {"ret": -2}, {"buf": ord("c"), "count": 3}, {"tv_nsec": 12345}, {"argv": "abcdef"}
    ]  # fmt: skip


@pytest.mark.also_guest("6.1")
def test_each_of_a_glob_has_its_own_fields(cli, program):
    result, found = hits(cli, program, "family", "sched:sched_process_[ef][xo]* $params")
    by_name = dict(found[:-1])
    fork, execution = by_name["sched_process_fork"], by_name["sched_process_exec"]
    assert list(fork) == ["parent_comm", "parent_pid", "child_comm", "child_pid"]
    assert (fork["parent_comm"], execution["filename"]) == ("hooks", "/bin/true")
    assert execution["pid"] == fork["child_pid"] == by_name["sched_process_exit"]["pid"]
    assert "warning" not in result.stderr


def test_a_field_that_some_lack_gets_one_warning(cli, program):
    result, found = hits(cli, program, "calls", "syscalls:sys_enter_[ow]* filename")
    assert found == [
        ("sys_enter_openat", {"filename": "/no/such/file"}),
        ("sys_enter_write", {"filename": None}),
    ]
    (warning,) = [line for line in result.stderr.splitlines() if "warning" in line]
    assert warning.endswith("it has no field 'filename'")


@pytest.mark.also_guest("6.1")
def test_text_on_an_untouched_page_is_waited_for_or_else_missing(cli, program):
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    may_wait = live_target().has("sleepable_tracepoints")
    assert may_wait or release < (7, 3)
    for value, text in (("filename", "/never/touched"), ("filename:string[6]", "/never")):
        _, found = hits(cli, program, "cold", f"syscalls:sys_enter_chdir {value}")
        assert found == [("sys_enter_chdir", {"filename": text if may_wait else None})]


def test_a_probe_that_may_wait_loads_under_a_cgroups_guard():
    cgroups = re.findall(r"(\S+) cgroup2 ", Path("/proc/mounts").read_text())
    folder = cgroups[0] if cgroups else unavailable("needs cgroup2")
    with bpfload.probe("syscalls:sys_enter_chdir filename", cgroup=folder) as query:
        assert len(query.places) == 1  # the verifier has accepted it, and nothing is attached


@pytest.mark.parametrize(
    ("definition", "advice"),
    [
        ("sched:sched_swich", "sched:sched_switch"),
        ("task:sched_switch", "sched:sched_switch"),
        ("shed:*", "sched:*"),
        ("sched:sched_switch prev_com", "prev_comm"),
        ("sched:sched_switch args->prev_comm", "a field's bare name: prev_comm"),
        ("sched_process_exec", "sched:sched_process_exec"),
        ("shop:sale", "usdt:shop:sale"),
    ],
)
def test_a_mistake_gets_advice(cli, definition, advice):
    assert f"try: {advice}" in cli("sites", definition, status=1).stderr


def test_a_glob_lists_each_ones_fields():
    sites = [found.site for found in bpfload.find_sites("syscalls:sys_*_openat")]
    assert {site.function: [fetch.name for fetch in site.fetches] for site in sites} == {
        "syscalls:sys_enter_openat": ["dfd", "filename", "flags", "mode"],
        "syscalls:sys_exit_openat": ["ret"],
    }
