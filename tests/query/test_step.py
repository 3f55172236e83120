"""The interpreter, given a call's values, shows the hit that the kernel gives for that call."""

import os
import re
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.host import features
from bpfload.query.rows import count_row
from tests.kernel.helpers import in_child

CALL = {
    "o->id": 7, "o->colour": "GREEN", "o->path": "/up", "o->code": "ab", "o->low": 5,
    "o->high": -200, "o->next->id": 8, "o->count": 2, "o->words[o->count - 1]": "-l",
    "small": -3, "pair": {"left": 1, "right": -2}, "seventh": 77, "total": 40, "$comm": "app",
}  # fmt: skip
SHOWN = "o->id o->colour o->path o->code o->low o->high o->next->id o->words[o->count-1] small pair"
_SDT = "-idirafter/usr/include/x86_64-linux-gnu"


@pytest.fixture
def app(compile_native):
    return compile_native("stepped.c", name="app")


def in_kernel(app, definition, *words, **options):
    with bpfload.probe(definition, binary=app, **options) as query:
        query.spawn([app, *words])
        query.wait()
        return list(map(count_row, query.counts())) if query.request.counts else query.read()


def stepped(app, definition, args, **options):
    return bpfload.ProbeExecution(definition, binary=app, args=args, **options)


@pytest.mark.root
@pytest.mark.parametrize(
    ("compiler", "flags"), [("gcc", "-O2"), ("gcc", "-O0 -no-pie"), ("clang", "-O2")]
)
def test_variables(compile_native, compiler, flags):
    app = compile_native("stepped.c", *flags.split(), compiler=compiler, name="app")
    definition = f"handle {SHOWN} seventh total kb=(o->id * small) $comm"
    (real,) = in_kernel(app, definition)
    assert None not in real.args.values()
    assert stepped(app, definition, CALL).hit.args == real.args


@pytest.mark.root
@pytest.mark.parametrize(
    ("definition", "args"),
    [
        ("handle mine", {"mine": -9}),
        ("handle arg3 +0(%di):s64", {"arg3": 4, "+0(%di):s64": 7}),
        ("usdt:shop:order path=arg0:string arg1", {"path": "/up", "arg1": -3}),
        (
            "handle%return o->id was=entry(o->id) entry(o->path) small pair total $retval",
            {**CALL, "o->id": 8, "was": 7, "retval": 26},
        ),
        (
            "syscalls:sys_enter_faccessat2 dfd filename mode",
            {"dfd": -5, "filename": "/no/file", "mode": 4},
        ),
        ('sched:sched_process_exec filename if filename ~ "/bin/*"', {"filename": "/bin/true"}),
    ],
)
def test_each_kind_of_point(app, definition, args):
    (real,) = in_kernel(app, definition, "exec")
    assert None not in real.args.values()
    assert stepped(app, definition, args).hit.args == real.args


@pytest.mark.root
@pytest.mark.parametrize(
    "options",
    [
        {"by": "o->path,o->colour", "where": "small < 0"},
        {"hist": "o->high"},
        {"hist": "seventh", "step": 10, "by": "$comm"},
        {"stats": "o->high", "interval": 100},
        {"by": "small", "where": "small > 0"},
    ],
)
def test_aggregates(app, options):
    rows = list(map(count_row, stepped(app, "handle", CALL, **options).counts()))
    assert rows == in_kernel(app, "handle", **options)


def test_the_task_and_the_clock(app):
    args = {"$pid": 12, "tid": 13, "$uid": 14, "$cpu": 3, "$time": 99, "$duration": 5_000_000}
    hit = stepped(app, "handle%return $pid $tid $uid $cpu $time $duration", args).hit
    assert list(hit.args.values()) == list(args.values())
    assert (hit.pid, hit.tid, hit.time_ns) == (12, 13, 99)


@pytest.mark.parametrize("site", ["stepped.c:29", 29])
def test_the_return_statement(app, site):
    hit = stepped(app, "handle%return $site small $duration", {"$site": site, "small": 3}).hit
    assert hit.args == {"site": "stepped.c:29", "small": 3, "duration": 0}


def test_an_argument_is_given_as_its_format_shows_it(app):
    args = {"address": "10.1.2.3", "port": 443}
    hit = stepped(app, "handle address=pair.left:ip port=pair.right:port pair.left:u32", args).hit
    assert hit.args == {**args, "left": 0x0302010A}


def test_another_architecture(compile_native):
    app = compile_native("stepped.c", _SDT, machine="aarch64")
    run = stepped(app, "handle small", {}, registers={"x1": 0xFD}, arch="arm64")
    assert run.hit.args == {"small": -3}


def test_each_site_of_a_shared_program_has_its_own_code(app):
    definitions = "handle small", "main argc", "handle%return $retval"
    for site, name in enumerate(["small", "argc", "retval"]):
        run = bpfload.ProbeExecution(*definitions, binary=app, site=site, args={name: 9})
        assert run.hit.args == {name: 9}


@pytest.mark.root
def test_it_needs_no_root(app):
    def body():
        assert stepped(path, "handle%return small", {"small": 4}).hit.args == {"small": 4}
        return "\n".join(bpfload.explain_probe("handle%return small", binary=path))

    def as_nobody():
        features._probe.cache_clear()
        os.setuid(65534)
        assert "assuming a read cannot wait" in body()

    with open(os.memfd_create("app"), "wb", buffering=0) as file:
        path = f"/proc/self/fd/{file.fileno()}"
        file.write(Path(app).read_bytes())
        assert "assuming" not in body()  # this imports all, as that user may not read the checkout
        in_child(as_nobody)


def test_the_command(cli, app):
    def shown(*words, definition="handle o->id o->path"):
        return cli("step", "-q", definition, *words, "--", app).stdout

    head = "  0.000000 sandbox[1000] handle "
    assert shown("--arg", "id=-0x10", "--arg", 'o->path="12"') == head + 'id=-16 path="12"\n'
    assert shown("--arg", "path=a\x1b[2J").endswith('id=0 path="a\\x1b[2J"\n')
    assert shown("--arg", "id=010", "--arg", "path=NULL").endswith("id=8 path=<unreadable>\n")
    raw = "--reg", "di=0x1000", "--poke", "0x1000=09 00 00 00 00 00 00 00"
    assert shown(*raw) == head + "id=9 path=<unreadable>\n"
    assert shown(*raw, "--if", "id > 9") == "[no hit, as the condition is false]\n"
    assert shown("--if", "id > 9") == "[1 hit could not be tested]\n"
    assert shown("--stack", "--arg", "id=1").startswith(head + "id=1")
    assert shown("--arg", "$duration=1.5ms", definition="handle%return $duration").endswith(
        "1.5ms\n"
    )
    assert shown("--by", "small", "--arg", "small=5").split() == ["count", "small", "1", "5"]


def test_steps_have_reasons_and_go_on_from_the_entry_to_the_return(cli, app):
    words = "step", "-x", app, "handle%return small", "--arg", "small=3"
    *lines, hit = cli(*words, "-i", input="c\n").stdout.splitlines()[1:]
    headings = [line for line in lines if line.startswith("--")]
    assert headings == ["-- at the call's entry", "-- the probe's code"]
    assert all(re.search(r"  # \S+ \S", line) for line in lines if line not in headings)
    assert hit.endswith("small=3")
    *steps, row = cli(*words, "--json").rows()
    assert len(steps) == len(lines) - 2 and row["args"] == {"small": 3}


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({"smal": 1}, "try: small"),
        ({"small": 300}, "-128 to 127"),
        ({"o->low": 8}, "0 to 7"),
        ({"o->high": 256}, "-256 to 255"),
        ({"o->code": "toolong"}, "too long"),
        ({"o->colour": "GREN"}, "try: GREEN"),
        ({"small * 2": 7}, "cannot have that value"),
        ({"$duration": 1}, "needs a return probe"),
        ({"seventh": "many"}, "not a valid long"),
        ({"$pid": "me"}, "not a valid"),
    ],
)
def test_a_value_that_does_not_fit(app, args, said):
    with pytest.raises(bpfload.BpfError, match=re.escape(said)):
        stepped(app, "handle", args)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("step -x {app} handle --site 1", "from 0 to 0"),
        ("step -x {app} handle --set small=1", "--set is for objects"),
        ("explain absent.o", "absent.o"),
        ("explain absent.o --by x", "--by is for definitions"),
        ("explain absent.o handle", "must stand alone"),
    ],
)
def test_refusals(cli, app, words, said):
    result = cli(*words.format(app=app).split(), status=None)
    assert result.returncode and said in result.stderr and "no function" not in result.stderr
