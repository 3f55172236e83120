"""A timed function that calls others gets the kernel's return probe only where that is harmless."""

import os
import platform
from collections import Counter

import pytest

from bpfload.formats.abi.arch import X86_64
from bpfload.lang.definitions import parse_definition
from bpfload.planner.calls.tables import MAX_LASTING
from bpfload.planner.return_probes import return_probes
from bpfload.sites.resolve import resolve
from bpfload.target import Target
from tests.planner.calls.helpers import build, traced

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="arm64 keeps its exits")
TAME = ["tame_calls", "tame_formats", "tame_sleeps", "tame_ends"]
WILD = ["recurses", "calls_pointer", "asks_caller", "is_looked_at", "sorts", "deep"]
HARDENED = "-fstack-protector-all", "-fcf-protection", "-D_FORTIFY_SOURCE=2", "-fno-plt"


def by_kernel(program, functions, arguments="$duration", pid=None):
    target = Target(X86_64, pid=pid)
    probes = (parse_definition(f"{f}%return {arguments}", binary=str(program)) for f in functions)
    sites = [site for probe in probes for site in resolve(probe, target).sites]
    pairs = zip(sites, return_probes(sites, target), strict=True)
    return [site.function for site, how in pairs if how.kind == "uretprobe"]


@pytest.mark.parametrize("flags", [(), ("-O0",), HARDENED])
def test_which_functions_qualify(flags):
    assert by_kernel(build("nested.c", "-w", *flags), TAME + WILD) == TAME


def test_a_return_that_the_kernel_would_miss_keeps_its_exits():
    program = build("nested.c", "-w")
    assert by_kernel(program, TAME, arguments="$retval") == []
    assert by_kernel(program, ["tame_calls", "tame_sleeps"], pid=os.getpid()) == ["tame_calls"]


@pytest.mark.parametrize(
    "name", ["signal", "_setjmp", "swapcontext", "pthread_cancel", "fopencookie"]
)
def test_nothing_qualifies_in_a_program_that_uses(name):
    use = f"void {name}(void); void *used = {name};\n"
    assert by_kernel(build(["nested.c", use], "-w"), TAME) == []


@pytest.mark.root
@pytest.mark.also_guest("6.12")
@pytest.mark.slow_on("6.12")
def test_each_call_is_timed_or_counted(tmp_path):
    program = build("nested.c", "-w", "-fno-omit-frame-pointer")
    definitions = [f"{name}%return n $duration $retval" for name in (*TAME, "recurses")]
    definitions += [f"{name}%return $duration" for name in ("deep*", *WILD[1:-1])]
    result = traced(tmp_path, ["probe", "-x", program, *definitions], [program])

    hits = [(hit["function"], hit["args"]) for hit in result.of("hit")]
    counts = Counter(name[:4] if name.startswith("deep") else name for name, _ in hits)
    assert counts == {
        **dict.fromkeys(WILD, 1), "recurses": 100, "deep": 80,
        "tame_calls": 2, "tame_formats": 2, "tame_sleeps": 2, "tame_ends": 2,
    }  # fmt: skip
    slept = [args for name, args in hits if name == "tame_sleeps"]
    assert [(args["n"], args["retval"]) for args in slept] == [(0, 3), (1, 6)]
    assert all(args["duration"] >= 3_000_000 for args in slept)
    assert result.unreturned() == {"tame_ends": (0, 1, 0)}


@pytest.mark.root
def test_more_frames_than_there_are_lasting_records(tmp_path):
    frames = MAX_LASTING + 500
    source = f"""
    __attribute__((noipa)) long leaf(long n, char *room) {{ return n; }}
    __attribute__((noipa)) long lower(long n) {{ char room[16 * n]; return leaf(n, room); }}
    int main(void) {{ for (long n = 0; n < 2 * {frames}; n++) lower(n % {frames} + 1); }}
    """
    program, key = build(source), "wrong=(n != $retval)"
    words = "probe", "-x", program, "leaf%return", "--by", key, "--sum", "n"
    result = traced(tmp_path, words, [program])
    assert [(row["count"], row["sum"]) for row in result.of("count")] == [
        (2 * frames, frames * (frames + 1))
    ]
    assert not result.of("gap")
