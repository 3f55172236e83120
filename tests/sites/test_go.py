"""Go's calling convention, names and goroutines, judged by what the program says of itself."""

import json

import pytest

from bpfload.errors import BpfError
from bpfload.formats.elf.go_names import functions_meant
from support import compile_go
from tests.sites.helpers import HERE, expected, observe, resolution, sites

PLAIN, STRIPPED = "-gcflags=-N -l", "-ldflags=-s -w"
BUILDS = [
    pytest.param("conda", (), id="conda optimised"),
    pytest.param("debian", (PLAIN,), id="debian plain"),
    pytest.param("conda", (PLAIN,), id="conda plain", marks=pytest.mark.slow),
    pytest.param("debian", (), id="debian optimised", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.root
@pytest.mark.also_guest("arm64")
@pytest.mark.parametrize(("compiler", "flags"), BUILDS)
def test_values_are_those_that_the_program_knows(compiler, flags):
    program = compile_go(HERE / "called.go", *flags, compiler=compiler)
    seen, wanted = judged(program, expected(program))
    lacking = [name for name in seen if "perhaps" in name and seen[name] == [[None]] and not flags]
    assert seen | {name: wanted[name] for name in lacking} == wanted


@pytest.mark.root
@pytest.mark.also_guest("arm64")
@pytest.mark.parametrize("compiler", ["conda", pytest.param("debian", marks=pytest.mark.slow)])
def test_a_stripped_program_has_its_ids_generics_and_inlined_frames(cli, compiler):
    program = compile_go(HERE / "called.go", STRIPPED, compiler=compiler)
    seen, wanted = judged(program, ["main.grows $goid", "Larger arg2:s8"])
    assert seen == {"main.grows $goid": wanted["main.grows $goid"], "Larger arg2:s8": [[-9], [9]]}
    probed = cli("probe", "--json", "--stack", "-o", "hits", "main.marked", "--", program, "stack")
    callers = probed.stdout.split()
    assert callers[:4] == ["main.marked", "main.inner", "main.outer", "main.main"]
    assert stack_in("hits") == callers
    cli("trace", "--json", "-k", "-e", "getppid", "-o", "calls", "--", program, "stack")
    assert stack_in("calls")[1:] == ["syscall.Getppid", *callers[1:]]


def judged(program, definitions):
    """What the probes see, and what the program says in that very run, as ids vary."""
    command = ["sh", "-c", 'exec "$0" > said', program]
    return observe(program, definitions, command, allow_missing=True), expected("cat", "said")


def stack_in(path):
    with open(path) as rows:
        (stack,) = (row["stack"] for row in map(json.loads, rows) if row.get("stack"))
    return [frame["symbol"] for frame in stack]


@pytest.mark.parametrize(
    ("wanted", "meant"),
    [
        ("errors.New", ["errors.New"]),
        ("pkg/errors.New", ["github.com/pkg/errors.New"]),
        ("New", []),
        ("http.Header.Get", ["net/http.Header.Get"]),
        ("http.(*Header).Get", ["net/http.(*Header).Get"]),
        ("ttp.Header.Get", []),
        ("Header.Get", ["net/http.(*Header).Get", "net/http.Header.Get"]),
        ("Reader.Read", []),
        ("yaml.v3.Marshal", ["gopkg.in/yaml%2ev3.Marshal"]),
        ("Map", ["main.Map[go.shape.[]a.B]", "main.Map[go.shape.int]"]),
        ("main.Map[go.shape.int]", ["main.Map[go.shape.int]"]),
        ("Map.func1", ["main.Map[go.shape.int].func1"]),
        ("*.New", []),
    ],
)
def test_names(wanted, meant):
    known = """errors.New github.com/pkg/errors.New net/http.Header.Get net/http.(*Header).Get
        gopkg.in/yaml%2ev3.Marshal main.Map[go.shape.int] main.Map[go.shape.[]a.B] main.Map[int]
        main.Map[go.shape.int].func1 bufio.(*Reader).Read bytes.(*Reader).Read"""
    assert sorted(functions_meant(wanted, known.split())) == meant


def test_a_line_of_a_function_a_wrapper_and_code_without_goroutines(compile_native):
    program = compile_go(HERE / "called.go")
    start = sites(program, "main.mixed")[0].line
    assert [site.line for site in sites(program, "main.mixed:1")] == [start + 1]
    assert "wrapper" in resolution(program, "syscall.(*Errno).Error").warnings[0]
    with pytest.raises(BpfError, match="no \\$goid in main"):
        sites(compile_native("int main(void) { return 0; }"), "main $goid")


OLD_GO = """package main
import ("fmt"; "runtime")
var kept *int
//go:noinline
func deep(n int) int { var room [64]int; room[n%64] = n; if n == 0 { return 0 }; return deep(n-1) + room[n%64] }
//go:noinline
func grows(n int, p *int) (sum int, twice int) { defer func() {}(); *p = n + 1; return deep(n), 2 * n }
//go:noinline
func bump(p *int) { *p++ }
//go:noinline
func partly(n int) (first int, second int) { second = n; bump(&second); return 7, second }
func main() {
    for n, done := 100, make(chan bool); n <= 300; n += 100 {
        go func() {
            var id, local int
            text := make([]byte, 64)
            fmt.Sscanf(string(text[:runtime.Stack(text, false)]), "goroutine %d", &id)
            sum, twice := grows(n, &local)
            fmt.Println(n, local, sum, twice, id)
            done <- true
        }()
        <-done
    }
    partly(1)
}
"""  # noqa: E501


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("version", ["1.16", "1.17"])
def test_old_go_whose_stack_moves_in_a_call(cli, version, tmp_path):
    program, said = compile_go(OLD_GO, compiler=f"conda={version}"), tmp_path / "said"
    command = "--json", "-x", program, "--", "sh", "-c", 'exec "$0" > "$1"', program, said

    def lines():
        return [list(map(int, line.split())) for line in said.read_text().splitlines()]

    hits = cli("probe", "grows%return n *p sum twice $goid", *command).rows("hit")
    assert [list(hit["args"].values()) for hit in hits] == lines()
    trees = cli("calls", "--depth=0", "grows n", *command).rows("call")
    found = [(row["args"]["n"], row["retval"], row["goroutine"]) for row in trees]
    assert found == [(n, [total, twice], goid) for n, _, total, twice, goid in lines()]
    # Go 1.17 lists only `second`, which would then seem to be in the register of `first`.
    result = cli("probe", "partly%return second", *command, status=None)
    assert [hit["args"]["second"] for hit in result.rows("hit")] == [2] * (version == "1.16")
