"""What each command does, from Python. The values are those that the programs' sources state."""

import io
import json
import os
import pickle
import subprocess

import pytest

import bpfload
from support import CHECKOUT, require

EXAMPLES = CHECKOUT / "examples"
SERVER = EXAMPLES / "demo/server.c"
SUM = "r0 = 0\nr3 = *(u8 *)(r1 + 0)\nr0 += r3\nr3 = *(u8 *)(r1 + 1)\nr0 += r3\nexit\n"
REJECTED = """
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
SEC("xdp") int good(struct xdp_md *c) { return XDP_PASS; }
SEC("xdp") int bad(struct xdp_md *c) { return *(char *)(long)c->data; }
"""


@pytest.fixture
def app(compile_native):
    return compile_native(SERVER, "-O2", "-g")


def test_sites_are_where_the_symbol_table_has_them(app):
    symbols = subprocess.check_output([require("nm"), app], text=True)
    [address] = [int(line.split()[0], 16) for line in symbols.splitlines() if " T handle" in line]
    [found] = bpfload.find_sites("handle r->id", binary=app)
    assert (found.site.address, found.return_probe) == (address, None)
    assert [fetch.name for fetch in found.site.fetches] == ["id"]
    [found] = bpfload.find_sites("handle:4", binary=app, variables=True)
    assert {"r", "blocks"} <= {fetch.name for fetch in found.site.fetches}


def test_lines_are_those_of_the_source(app):
    [function] = bpfload.find_lines("ask_backend", binary=app)
    lines = SERVER.read_text().splitlines()
    assert "void ask_backend(" in lines[function.declared - 1]
    assert any("usleep" in lines[number - 1] for number in function.lines)


def test_a_missing_function_has_its_name(app):
    with pytest.raises(bpfload.FunctionNotFound, match="try: handle") as caught:
        bpfload.find_sites("handel", binary=app)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.name, error.binary) == ("handel", str(app))


def test_a_listing_goes_to_an_object_and_back():
    data = bpfload.assemble(SUM)
    assert bytes.fromhex("b700000000000000 7113000000000000 0f30000000000000") in data
    assert any("r3 = *(u8 *)(r1 + 1)" in line for line in bpfload.disassemble(data))


def test_an_execution_goes_step_by_step(tmp_path):
    (tmp_path / "sum.s").write_text(SUM)
    execution = bpfload.Execution(tmp_path / "sum.s", context=bytes([5, 7]))
    assert [step.registers[0] for step in execution] == [0, 0, 5, 5, 12, 12]
    assert execution.result == bpfload.Execution(tmp_path / "sum.s", context=b"\5\7").result == 12


@pytest.mark.root
def test_check_gives_the_verifiers_verdicts(compile_bpf):
    verdicts = {verdict.name: verdict for verdict in bpfload.check(compile_bpf(REJECTED))}
    assert verdicts["good"].error is None
    assert len(verdicts["good"].tag) == 16
    assert "invalid access to packet" in verdicts["bad"].error.log


@pytest.mark.root
def test_a_runner_reads_every_buffer(compile_bpf, tmp_path):
    with bpfload.Runner(bpfload.plan(compile_bpf(EXAMPLES / "opens.bpf.c"))) as runner:
        runner.spawn(["touch", tmp_path / "mine"])
        seen = [(name, event.path) for name, batch in runner.batches() for event in batch]
    assert ("events", str(tmp_path / "mine")) in seen


@pytest.mark.root
def test_a_query_gives_hits_and_counts(app):
    with bpfload.probe("handle r->id r->path", binary=app, where="r->size > 0") as query:
        process = query.spawn([app])
        hits = [(hit.pid, hit.args["id"], hit.args["path"]) for hit in query]
    assert hits == [(process.pid, 100, "/index.html"), (process.pid, 101, "/upload")]
    with bpfload.probe("handle", binary=app, by="r->method") as query:
        query.spawn([app]).wait()
        assert [count.count for count in query.counts()] == [2, 1]


@pytest.mark.root
def test_a_tracer_writes_rows_and_a_timeline():
    rows, timeline = io.BytesIO(), io.BytesIO()
    with bpfload.Tracer("chdir") as tracer:
        tracer.spawn(["sh", "-c", "cd /usr"])
        tracer.write(rows, json=True, timeline=timeline)
    assert json.loads(rows.getvalue().splitlines()[0])["args"] == {"filename": "/usr"}
    assert "chdir" in [event["name"] for event in json.loads(timeline.getvalue())]


@pytest.mark.root
def test_a_tool_warns_of_descendants_that_run_on():
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"), bpfload.Tracer("chdir") as tracer:
        tracer.spawn(["sh", "-c", "exec 3<&0; cat <&3 &"], stdin=stdin)
        with pytest.warns(bpfload.BpfWarning, match="1 process runs on"):
            list(tracer)
    assert [gap.kind for gap in tracer.gaps] == ["left_running"]
