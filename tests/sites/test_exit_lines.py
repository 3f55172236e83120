"""`$site` at a return, judged by a twin of each program that prints where its calls left."""

import functools
import random
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import bpfload
from bpfload.errors import BpfWarning
from bpfload.query.sites import find_sites
from support import compile_go, compile_native

pytestmark = pytest.mark.root
PRELUDE = """#include <stdio.h>
volatile int seen; int left;
__attribute__((noinline, weak)) int step(int n) { return seen += n & 1, n * 7 + 3 & 15; }
static inline int twice(int n) { if (n > 9) return 1; return 2 * step(n); }
"""
TESTS = ["n & {b}", "step(n + {k}) > {k}", "n % 5 == {k} % 5", "x > {k}", "twice(n & 15) > {k}"]
RESULTS = ["-1", "-1", "0", "{k}", "x", "n + {k}", "step(x)", "step(n) + 1", "twice(x)"]
WORK = ["x += step(n + {k});", "seen = {k};", "x ^= n >> {k} % 3;", "step(x);"]
INPUTS = 32


def statements(rng, depth, is_void):
    """Yield lines, in which @ stands before each `return`."""

    def one_of(forms):
        return rng.choice(forms).format(k=rng.randrange(12), b=1 << rng.randrange(5))

    def leaving():
        return "@return;" if is_void else f"@return {one_of(RESULTS)};"

    for _ in range(rng.randint(1, 4) if depth else 0):
        kind = rng.choice(["work", "work", "guard", "guard", "short", "block", "loop", "goto"])
        if kind == "work":
            yield one_of(WORK)
        elif kind == "guard":
            yield from (f"if ({one_of(TESTS)})", leaving())
        elif kind == "short":
            yield f"if ({one_of(TESTS)}) {leaving()}"
        elif kind == "goto":
            yield from (f"if ({one_of(TESTS)})", "goto out;")
        else:
            is_loop = kind == "loop"
            yield "for (int i = n & 3; i--; x++) {" if is_loop else f"if ({one_of(TESTS)}) {{"
            yield from statements(rng, depth - 1, is_void)
            yield from (one_of(WORK), "}") if is_loop else (leaving(), "}")
    if depth == 2:
        yield from (one_of(WORK), "out:", *rng.choice([[], [one_of(WORK)]]), leaving())


def program_text(seed, count):
    rng, lines = random.Random(seed), PRELUDE.splitlines()
    for number in range(count):
        is_void = number % 4 == 3
        lines += [
            f"__attribute__((noinline, weak)) {'void' if is_void else 'int'} f{number}(int n)"
        ]
        lines += ["{", "int x = n;", *statements(rng, 2, is_void), "}"]
    calls = "".join(f'f{number}(n); printf("%d\\n", left);' for number in range(count))
    return "\n".join(
        [*lines, f"int main(void) {{ for (int n = 0; n < {INPUTS}; n++) {{ {calls} }} }}\n"]
    )


def sites_at(program, definition):
    with bpfload.probe(definition, binary=program) as query:
        query.spawn([program], stdout=subprocess.DEVNULL)
        return [hit.args["site"] for hit in query]


def outcomes(tmp_path, build, seed, count):
    """Count the calls whose statement is named, and those of which only an earlier line is."""
    compiler, *flags = build.split()
    text, source = program_text(seed, count), tmp_path / f"exits{seed}.c"
    source.write_text(text.replace("@", ""))
    twin = compile_native(text.replace("@", "if (left = __LINE__, 0); else "), "-O0", "-w")
    true_lines = subprocess.check_output([twin], text=True).split()
    program = tmp_path / "exits"
    subprocess.run([compiler, "-g", "-w", *flags, source, "-o", program], check=True)
    found = Counter()
    for line, site in zip(true_lines, sites_at(program, "f[0-9]*%return $site"), strict=True):
        is_named = not site.startswith("after ")
        assert not is_named or site == f"{source.name}:{line}", (line, site, source)
        found[is_named] += 1
    return found[True], found[False]


@pytest.mark.parametrize(
    ("build", "share"), [("gcc -O0", 0.85), ("gcc -O2", 0.35), ("clang -O2", 0.2)]
)
def test_a_named_statement_is_the_one_that_ran(tmp_path, build, share):
    named, vague = outcomes(tmp_path, build, seed=1, count=24)
    assert named >= share * (named + vague)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["-O0", "-O1", "-O2", "-O3", "-Os"])
@pytest.mark.parametrize("compiler", ["gcc", "clang", "clang-19"])
def test_many_programs(tmp_path, compiler, level):
    counts = [outcomes(tmp_path, f"{compiler} {level}", seed, 40) for seed in range(1, 4)]
    named, vague = map(sum, zip(*counts, strict=True))
    print(f"{compiler} {level}: {named / (named + vague):.0%} of {named + vague} calls are named")
    assert named


CLASSIFY = """#include <string>
volatile int seen;
__attribute__((noipa)) int other(int n) { seen = n; return n; }
extern "C" __attribute__((noipa)) int classify(int n)
{
    if (n < 0) {
        std::string text(-n + 20, 'x');
        return other(text[1]) * 2;
    }
    if (n == 9)
        throw n;
    if (n & 1)
        return classify(n - 1) + other(1);
    seen = 2;
    return other(n);
}
int main() { for (int n : {-1, 9, 3, 4}) try { classify(n); } catch (int) {} }
"""


@pytest.fixture(scope="module")
def classify(tmp_path_factory):
    source = tmp_path_factory.mktemp("exits") / "classify.cc"
    source.write_text(CLASSIFY)

    def build(*flags):
        program = source.with_name("classify" + "".join(flags))
        subprocess.run(["g++", *flags, source, "-o", program], check=True)
        return program

    return functools.cache(build)


@pytest.mark.filterwarnings("ignore:no return of classify")
@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_it_is_a_key_under_recursion_destructors_and_tail_calls(classify, level):
    program = classify("-g", level)
    with bpfload.probe("classify%return", binary=program, by="site", sum="n") as query:
        query.spawn([program]).wait()
        found = {count.key["site"]: (count.count, count.sum) for count in query.counts()}
    assert found == {"classify.cc:8": (1, -1), "classify.cc:13": (1, 3), "classify.cc:15": (2, 6)}


@pytest.mark.filterwarnings("ignore:no return of classify", "ignore:inlined copies")
def test_without_lines_it_is_the_exit_instruction(classify):
    program = classify("-O2")
    listing = subprocess.check_output(["objdump", "--disassemble=classify", program], text=True)
    start = int(re.search(r"(\w+) <classify>:", listing)[1], 16)
    exits = re.findall(r"(\w+):.*\t(?:ret|jmp +\w+ <_Z5otheri>)", listing)
    found = sites_at(program, "classify%return $site")
    assert len(found) == 4 and len(set(found)) > 1
    assert set(found) <= {f"classify+{int(address, 16) - start}" for address in exits}


def test_a_leaf_gives_up_the_kernels_probe_for_it_unless_that_is_forced(classify):
    program = classify("-g", "-O2")
    [plain], [asked] = (find_sites(f"other%return {a}", binary=program) for a in ("", "$site"))
    assert (plain.return_probe.kind, asked.return_probe.kind) == ("uretprobe", "exits")
    assert sites_at(program, "other%return $site") == ["classify.cc:3"] * 4
    with pytest.warns(BpfWarning, match="with force=yes, no exit is probed"):
        assert sites_at(program, "force=yes;other%return $site") == [None] * 4


def test_in_go():
    source = Path(__file__).parents[1] / "planner/calls/moving.go"
    lines = source.read_text().splitlines()
    last, other = (
        lines.index(line) + 1
        for line in ("\t\treturn 0", "\treturn climb(n-1) + room[n%300] - n + 1")
    )
    found = Counter(sites_at(compile_go(source), "main.climb%return $site"))
    assert {site.partition(":")[2]: n for site, n in found.items()} == {
        str(last): 4,
        str(other): 196,
    }
