"""Parameters, entry() and $duration at a return, judged by what entered.c is written to do."""

import json
import re
import subprocess
import warnings
from collections import defaultdict

import pytest

import bpfload
from bpfload.errors import BpfError
from bpfload.query.sites import find_sites

root = pytest.mark.root
JOBS = (1, 2, 3)


@pytest.fixture(scope="module")
def program(compile_native):
    return compile_native("entered.c", "-pthread")


def hits(program, *definitions, case="values", **options):
    with bpfload.probe(*definitions, binary=program, **options) as query:
        query.spawn([program, case])
        return [hit.args for hit in query]


@root
@pytest.mark.filterwarnings("ignore:seventh is missing")
@pytest.mark.parametrize("build", ["gcc -O2", "gcc -O0", "clang -O2", "clang -O0"])
def test_parameters_are_as_on_entry_and_memory_is_as_at_the_return(compile_native, build):
    compiler, level = build.split()
    program = compile_native("entered.c", "-pthread", level, compiler=compiler)
    serve = (
        "serve%return tries $retval job->size path served was=entry(job->size) old=entry(path)"
        " entry(job->name) log=entry(job->log) grew=(job->size - entry(job->size))"
    )
    *served, spoilt = hits(program, serve, "spoil%return $params $retval")
    assert served == [
        {"tries": n + 1, "retval": 100 * (n + 1), "size": n + 10 * (n + 1), "path": f"X{n}"}
        | {"served": n, "was": n, "old": f"/{n}", "name": "before", "log": "new"}
        | {"grew": 10 * (n + 1)}
        for n in JOBS
    ]
    wide = {"first": 3, "text": "four", "last": 5}
    numbers = {"c": 6, "d": 7, "e": 8, "f": 9, "retval": 47}
    assert spoilt.pop("seventh") in ((10, None) if build == "clang -O2" else (10,))
    assert spoilt == {"pair": {"left": -1, "right": 2}, "wide": wide, **numbers}


@root
@pytest.mark.filterwarnings("ignore:inlined copies")
def test_without_debug_info_and_for_a_glob(compile_native):
    program = compile_native("entered.c", "-pthread", "-g0")
    definition = "ser*%return arg2:s32 now=arg1:string old=entry(arg1):string entry(+8(arg0))"
    found = [list(hit.values()) for hit in hits(program, definition)]
    assert found == [[n + 1, f"X{n}", f"/{n}", n] for n in JOBS]


@root
def test_conditions_and_keys(program):
    where = 'entry(path) ~ "/*" && entry(path) != "/2" && entry(path:string) != NULL && tries > 0'
    assert hits(program, "serve%return tries", where=where) == [{"tries": 2}, {"tries": 4}]
    options = {"by": "entry(path),tries", "sum": "entry(job->size)", "where": "duration > 0"}
    with bpfload.probe("serve%return", binary=program, **options) as query:
        query.spawn([program, "values"]).wait()
        found = {(*count.key.values(), count.sum) for count in query.counts()}
    assert found == {(f"/{n}", n + 1, n) for n in JOBS}


@root
@pytest.mark.parametrize("size", [10, 1499, 1500])
def test_a_kept_text_is_cut_where_any_other_is(cli, program, size):
    definition = "length%return old=entry(text) text"
    flags = "--json", "--string-size", size
    long, null = cli("probe", "-x", program, definition, *flags, "--", program, "values").rows(
        "hit"
    )
    assert long["args"] == {"old": "a" * size, "text": "a" * size}
    assert long.get("truncated", []) == (["old", "text"] if size < 1500 else [])
    assert null["args"] == {"old": None, "text": None}


@root
def test_a_duration_is_what_the_program_measures(cli, program, tmp_path):
    """Each lies between the function's own readings and its caller's, whatever the load."""
    rows = tmp_path / "rows"
    definition = "waits%return id micros $duration again=$duration"
    result = cli("probe", "-x", program, definition, "--json", "-o", rows, "--", program, "timed")
    clocks = [tuple(map(int, line.split())) for line in result.stdout.splitlines()]
    written = map(json.loads, rows.read_text().splitlines())
    found = {row["args"]["id"]: row["args"] for row in written if row["kind"] == "hit"}
    assert len(found) == len(clocks) == 60
    errors = defaultdict(list)
    for id_, inner, outer in clocks:
        args = found[id_]
        assert 1000 * args["micros"] <= inner <= args["duration"] == args["again"] <= outer
        errors[args["micros"], id_ % 2].append(args["duration"] / inner - 1)
    # A call may be preempted between our reading and its own, but hardly most calls.
    assert all(sorted(each)[len(each) // 2] < 0.05 for each in errors.values()), errors


@root
def test_text_gives_durations_their_units(cli, program):
    def shown(*flags):
        return cli("probe", "-x", program, *flags, "--", program, "values").stdout

    assert len(re.findall(r"duration=[0-9.]+[num]s\n", shown("serve%return $duration"))) == 3
    assert re.search(r"[0-9][num]s\b", shown("serve%return", "--hist", "$duration"))


@root
def test_a_call_that_began_before_tracing_has_no_values_from_its_entry(program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program, "blocked"], **pipes) as child, warnings.catch_warnings():
        warnings.simplefilter("ignore", bpfload.BpfWarning)
        assert child.stdout.readline() == b"in 10\n"
        with bpfload.probe("blocks%return n $retval $duration", binary=program) as query:
            query.follow(child.pid)
            child.communicate(b"ab")
            first, second = (hit.args for hit in query)
    assert first == {"n": None, "retval": 11, "duration": None}
    assert (second["n"], second["retval"]) == (20, 21) and second["duration"] > 0
    assert [(gap.kind, gap.count) for gap in query.gaps] == [("unentered", 1)]


@root
def test_a_section_name_passes_them_to_a_c_function(cli, compile_bpf, program):
    source = f"""
        #include <linux/bpf.h>
        #include <bpf/bpf_helpers.h>
        struct args {{ char path[8]; long size; }};
        long tries, grown, timed, second;
        SEC("exec={program};a=serve%return tries (job->size - entry(job->size)) $duration")
        int a(void *ctx, int err, int n, long more, long ns)
        {{ tries += n, grown += more, timed += !err && ns > 0 && ns < 60000000000; return 0; }}
        SEC("exec={program};args=struct;b=serve%return entry(path):string job->size if tries == 3")
        int b(void *ctx, int err, struct args *a)
        {{ second += a->path[0] == '/' && a->path[1] == '2' ? a->size : -1; return 0; }}
        char LICENSE[] SEC("license") = "GPL";
    """
    rows = cli("run", "--json", compile_bpf(source), "--", program, "values").rows("variable")
    found = {row["name"]: row["value"] for row in rows}
    assert found == {"tries": 9, "grown": 90, "timed": 3, "second": 32}


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("serve $duration", r"\$duration needs a return probe"),
        ("serve entry(tries)", r"entry\(\) needs a return probe"),
        ("serve%return entry($retval)", r"\$retval is not known at a call's entry"),
        ("serve%return result", "locals are gone"),
        ("serve%return trise", "tries"),
        ("serve%return &tries", "no address"),
    ],
)
def test_mistakes(program, definition, message):
    with pytest.raises(BpfError, match=message):
        find_sites(definition, binary=program)


def test_sites_says_that_parameters_come_from_the_entry(program):
    [found] = find_sites("serve%return $params", binary=program)
    assert [fetch.name for fetch in found.site.fetches] == ["job", "path", "tries"]
    assert all("entry(" in fetch.location for fetch in found.site.fetches)
