"""Programs that restart, are redeployed or start later, under a bpfload that goes on."""

import os
import secrets
import shutil
from contextlib import ExitStack

import pytest

import bpfload
from bpfload.kernel.attach.uprobes import newcomers
from bpfload.query.watch import session_of
from tests.metrics.helpers import (
    LAUNCHER,
    SERVED,
    eventually,
    exporting,
    get,
    keeper_of,
    until_traced,
    use_of,
)
from tests.metrics.node import PROGRAM, until_armed

pytestmark = pytest.mark.root

HITS = "bpfload_handle_total"


def test_a_unit_that_restarts_and_is_redeployed(node, app, compile_native):
    with ExitStack() as first:
        served = first.enter_context(node.unit("web.service", app))
        question = ("-x", app, "handle", "--by", "r->path", "--sum", "r->size")
        with exporting("probe", *question, "--cgroup", f"{node.cgroup}/web.service") as exporter:
            served.ask(3, 10, "/a")
            first.close()
            os.replace(shutil.copy(compile_native(SERVED, "-DVERSION=2"), f"{app}.new"), app)
            with node.unit("web.service", app) as served:
                until_traced(exporter, served)
                served.ask(4, 100, "/a")
            scrape = exporter.scrape()
    assert scrape.total(HITS, path="/a") == 7
    assert scrape.total("bpfload_handle_size_total", path="/a") == 430
    gaps = scrape.by("bpfload_gaps_total", "reason")
    assert (gaps["changed_cgroup"], gaps["changed_file"]) == (1, 1)


def test_a_container_that_comes_later_and_then_its_successor(node, images):
    name = f"web{secrets.token_hex(4)}"
    question = ("handle", "--by", "r->path,$container", "--container", name)
    with exporting("probe", *question, env=node.env) as exporter:
        assert exporter.scrape().total("bpfload_tracing") == 0
        assert get(exporter.url.replace("metrics", "ready"))
        for calls, image in enumerate(images, 5):
            with node.container(image, name) as served:
                until_traced(exporter, served)
                served.ask(calls, 1, "/a")
        assert exporter.scrape().by(HITS, "container", path="/a") == {name: 11}


def test_a_container_with_another_program_at_that_path_is_reported(node, images, compile_native):
    stranger = node.image(compile_native(SERVED, "-static", "-Dhandle=other"))
    question = ("-x", PROGRAM, "handle", "--by", "r->path", "--cgroup", node.cgroup)
    with exporting("probe", *question, env=node.env) as exporter:
        with node.container(images[0], "web") as served:
            until_traced(exporter, served)
            with node.container(stranger, "stranger"):
                eventually(lambda: exporter.scrape().total("bpfload_untraced_files") == 1)
                assert "no function 'handle'" in exporter.hear("is another file in a container")
                served.ask(5, 1, "/a")
            eventually(lambda: exporter.scrape().total("bpfload_untraced_files") == 0)
        assert exporter.scrape().total(HITS, path="/a") == 5


def test_a_program_that_an_overlay_copies_is_traced_and_nothing_counts_twice(node, images):
    question = ("-x", PROGRAM, "handle", "--by", "r->path", "--cgroup", node.cgroup)
    with ExitStack() as running:
        first, second, third = (running.enter_context(node.container(images[0], n)) for n in "abc")
        exporter = running.enter_context(exporting("probe", *question, env=node.env))
        for container in (second, first):
            os.chmod(f"/proc/{container.pid}/root{PROGRAM}", 0o700)
            inside = ("nsenter", "--mount", "--target", str(container.pid), PROGRAM)
            with node.unit("exec.scope", *inside) as copy:
                until_traced(exporter, copy)
                copy.ask(10, 1, "/a")
        until_traced(exporter, third)
        third.ask(1, 1, "/a")
        assert exporter.scrape().total(HITS, path="/a") == 21


def test_the_keeper_lets_go_of_ended_tasks_after_its_ring_was_full(node, app, monkeypatch):
    monkeypatch.setattr(newcomers, "_CAPACITY", 1)  # one record now passes for a fork storm
    with (
        node.unit("web.service", "sh", "-c", LAUNCHER, app) as launcher,
        bpfload.probe("handle", binary=app, by="$probe", cgroup=node.cgroup) as query,
    ):
        query.attach()
        keeper = eventually(lambda: keeper_of(os.getpid()))
        before = use_of(keeper)[1]
        for _ in range(20):
            launcher.ask(2)
        eventually(lambda: use_of(keeper)[1] <= before, 20)
        launcher.ask(2)
        assert query.counts()[0].count == 42


def test_a_container_that_ends_between_two_searches_is_a_gap_if_it_is_new(node, images, recwarn):
    with node.container(images[0], "lasting") as lasting:
        first = {"binary": PROGRAM, "by": "$probe", "cgroup": node.cgroup, "pid": lasting.pid}
        with bpfload.probe("handle", **first) as query:
            query.attach()
            session = session_of(query)
            roots = session._renewal._roots
            with roots._lock, node.container(images[0], "known") as brief:  # no search runs
                until_armed(brief)
                brief.ask(3)
            with session._lock:
                session._renewal._note_news(roots.search(at_once=True))
                assert "new_file" not in [gap.kind for gap in session.gaps_so_far()]
            with roots._lock, node.container(images[1], "new") as brief:
                brief.ask(50)
            session.detach()
            assert query.counts()[0].count == 3
    assert [gap.times for gap in session.gaps if gap.kind == "new_file"] == [1]
    assert any("1 container ended before the next search" in str(it.message) for it in recwarn)
