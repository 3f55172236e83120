"""arg0, arg1 and so on: the values are those that the program passes."""

import subprocess

import pytest

import support
from bpfload.errors import ResolveError
from bpfload.kernel.host.target import LiveTarget, live_target
from tests.sites.helpers import build, observe, sites
from tests.sites.hooks import hooks_program

pytestmark = pytest.mark.filterwarnings("ignore:inlined copies")

TEN = "ten arg0 arg1:string arg2:s32 arg5 arg6 arg7 arg8 arg9"
SEVERAL = "several arg0:s32 arg1 arg5 arg6 arg9"
EXPECTED = {TEN: [[1, "arguments", -3, 6, 7, 8, 9, 10]], SEVERAL: [[9, 11, 15, 16, 19]]}
GO = """
package main

//go:noinline
func greet(times int, name string, last int) int { return times + len(name) + last }

func main() { println(greet(3, "world", -4)) }
"""
CLONED = """
static __attribute__((noinline)) int scaled(int unused, int by, int n) { return by * n; }
int main(int n, char **words) { return scaled(n, 7, n) + scaled(n, 7, n + 1); }
"""


@pytest.mark.root
@pytest.mark.also_guest("arm64")
@pytest.mark.parametrize(
    "how", ["gcc -O2 -g0 -s -rdynamic", "gcc -O2 -g1", "gcc -O2", "gcc -O0", "gcc -O0 -g0"]
)
def test_in_registers_and_on_the_stack(how):
    program = hooks_program(how)
    assert observe(program, EXPECTED, [program, "arguments"]) == EXPECTED


@pytest.mark.root
def test_with_debug_info_they_have_their_types():
    program = hooks_program()
    seen = observe(program, ["ten arg1 arg2"], [program, "arguments"])
    assert seen == {"ten arg1 arg2": [["arguments", -3]]}
    with pytest.raises(ResolveError, match="sell has no arg3"):
        sites(program, "sell arg3")


@pytest.mark.root
def test_at_an_address_in_a_file_without_symbols(tmp_path):
    whole, stripped = hooks_program("gcc -O2 -g0"), tmp_path / "stripped"
    symbols = subprocess.check_output([support.require("nm"), whole], text=True).split()
    address = int(symbols[symbols.index("ten") - 2], 16)
    subprocess.run([support.require("strip"), "-o", stripped, whole], check=True)
    definition = f"{address:#x} arg3 arg9"
    assert observe(stripped, [definition], [stripped, "arguments"]) == {definition: [[4, 10]]}


@pytest.mark.root
def test_go_passes_words_in_registers_of_its_own():
    program = support.compile_go(GO, "-ldflags=-s -w")
    definition = "main.greet arg0 arg2 arg3:s64"
    assert observe(program, [definition]) == {definition: [[3, len("world"), -4]]}


def test_none_is_guessed_where_the_convention_does_not_hold():
    with pytest.raises(ResolveError, match=r"the optimiser made scaled\.(constprop|isra)"):
        sites(build(CLONED, "gcc -O2 -g0"), "scaled arg0")
    program = hooks_program("gcc -O0 -g0")
    with pytest.raises(ResolveError, match="only where a call enters a function"):
        sites(program, "ten+1 arg0")


class WithoutDwarf(LiveTarget):
    def debug_file(self, module=None):
        return None


class WithoutTypes(WithoutDwarf):
    def btf(self):
        return None


@pytest.mark.root
@pytest.mark.guest("6.1", "arm64")
@pytest.mark.parametrize("kernel", [LiveTarget, WithoutDwarf, WithoutTypes])
def test_in_the_kernel(kernel):
    """do_mmap's eighth argument, which is on x86-64's stack, points to an empty list."""
    live, program = live_target(), hooks_program("gcc -O2 -static")
    changing, mapping = "ksys_write arg1:string arg2", "do_mmap arg2 arg7:x64 +0(arg7):x64"
    target = kernel(live.arch, release=live.release)
    seen = observe(None, [changing, mapping], [program, "cold"], target)
    assert seen[changing] == [["/never/touched", 15]]
    if live.arch.name == "x86_64":
        size, head, following = seen[mapping][-1]
        assert (size, following) == (4096, head)
