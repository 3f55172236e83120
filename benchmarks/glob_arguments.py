"""A glob with an argument, in one compilation unit and in many: the whole command.

bpftrace is no peer here. It takes a tenth of a second to remove each probe, as uprobe_sites shows.
"""

import json
import re

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_bpf, compile_native
from benchmarks.probe_startup import await_keepers

FUNCTIONS_IN_A_UNIT = 100
SUM = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
char LICENSE[] SEC("license") = "GPL";
long total;
SEC("exec=%s;s=site_* n") int sum(void *ctx, int err, long n) { total += n; return 0; }
"""
FUNCTION = "__attribute__((noipa)) long site_{0}(int before, long n) {{ return n + {0}; }}\n"
MAIN = """
extern long (*const __start_sites[])(int, long), (*const __stop_sites[])(int, long);
int main(void)
{
	for (long n = 0; n < __stop_sites - __start_sites; n++)
		if (__start_sites[n](-1, 3 * n) != 4 * n)
			return 1;
}
"""


def unit_of(numbers):
    """Each unit adds its functions to one table, in the order of their numbers."""
    table = f'__attribute__((used, section("sites"))) static void *const table[{len(numbers)}]'
    names = ", ".join(f"site_{number}" for number in numbers)
    return "".join(map(FUNCTION.format, numbers)) + f"{table} = {{ {names} }};\n"


def rows(scale, scratch):
    numbers = range(4000 * scale)
    expected = [(f"site_{number}", 3 * number) for number in numbers]

    def printed(outcome):
        hits = map(json.loads, outcome.stdout.splitlines())
        assert [(hit["function"], hit["args"]["n"]) for hit in hits] == expected

    def listed(outcome):
        sites = [json.loads(line) for line in outcome.stdout.splitlines()]
        assert sorted(site["function"] for site in sites) == sorted(name for name, _ in expected)
        assert len({json.dumps(site["args"]) for site in sites}) == 1

    def summed(outcome):
        assert re.findall(r"\d+", outcome.stdout)[-1] == str(3 * sum(numbers))

    for size in (len(numbers), FUNCTIONS_IN_A_UNIT):
        units = [unit_of(numbers[first : first + size]) for first in numbers[::size]]
        program = compile_native([*units, MAIN], "-O1")
        question = ["--json", "-x", program, "site_* n"]
        contestants = [
            Contestant(f"bpfload {words[0]}", [BPFLOAD, *words], check, await_keepers)
            for words, check in (
                (["probe", *question, "--", program], printed),
                (["sites", *question], listed),
                (["run", "--json", compile_bpf(SUM % program), "--", program], summed),
            )
        ]
        yield Row(
            f"A glob with an argument: {len(numbers):,} sites, {size:,} in each unit",
            contestants,
            [Goal("wall", None, 1.0 * scale, contestant.name) for contestant in contestants],
            turns=3 if scale == 1 else 1,
            warm_up=scale == 1,
        )
