"""USDT marks in definitions: the values are the program's, and the marks are readelf's."""

import re
import subprocess

import pytest

from support import require
from tests.sites.helpers import observe
from tests.sites.hooks import hooks_program

OBJECT = r"""
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
long changes;
SEC("exec=PROGRAM;sold=usdt:shop:sale arg1") int sold(void *ctx, int err, long change)
{
	changes = 10 * changes + change;
	return 0;
}
char LICENSE[] SEC("license") = "GPL";
"""
SALE = "usdt:shop:sale arg0:string arg1 arg2"


@pytest.mark.root
@pytest.mark.parametrize(
    "how",
    [
        # On arm64, a global behind a section's anchor has no symbol, and so is missing.
        pytest.param(
            "gcc -O2 -g0 -fno-section-anchors", marks=pytest.mark.also_guest("6.1", "arm64")
        ),
        pytest.param("gcc -O0 -fuse-ld=lld", marks=pytest.mark.also_guest("6.1")),
    ],
)
def test_arguments_globs_and_semaphores(how):
    """The program passes the mark `sale` only while its semaphore is raised."""
    program = hooks_program(how)
    seen = observe(program, [SALE, "usdt:*:ref* arg0", "usdt:bank:sale"], [program, "marks"])
    assert seen == {
        SALE: [["tea", -3, 2.5], ["cake", 4, -0.25]],
        "usdt:*:ref* arg0": [[40], [-5]],
        "usdt:bank:sale": [[]],
    }


@pytest.mark.root
def test_only_the_semaphores_of_the_named_marks_are_raised(cli):
    program = hooks_program()
    result = cli("probe", "--json", "-x", program, "usdt:sale", "--", program, "marks")
    names = [hit["probe"] for hit in result.rows("hit")]
    assert names == ["usdt:shop:sale", "usdt:shop:sale", "usdt:bank:sale"]
    assert re.findall(r"^\d$", result.stdout + result.stderr, re.M) == ["0"]


@pytest.mark.root
def test_debug_info_adds_types_and_variables():
    program = hooks_program()
    definition = "usdt:shop:sale ((struct order *)arg3)->id order->item @till"
    seen = observe(program, [definition], [program, "marks"])
    assert seen == {definition: [[1, "tea", 40], [2, "cake", 40]]}


@pytest.mark.root
def test_a_function_in_c_receives_the_arguments(cli, compile_bpf):
    program = hooks_program()
    built = compile_bpf(OBJECT.replace("PROGRAM", str(program)))
    [row] = cli("run", "--json", built, "--", program, "marks").rows("variable")
    assert row["value"] == 10 * -3 + 4


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_sites_are_the_notes_that_readelf_shows(cli, machine):
    program = hooks_program(machine=machine)
    notes = subprocess.check_output([require("readelf"), "-n", program], text=True)
    pattern = r"Provider: (\w+)\s+Name: (\w+)\s+Location: (\w+).*\n\s+Arguments: ?(.*)"
    expected = [
        (f"usdt:{provider}:{name}", int(address, 16), operands.count("@"))
        for provider, name, address, operands in re.findall(pattern, notes)
    ]
    rows = cli("sites", "--json", "-x", program, "usdt:*").rows("site")
    assert [(row["function"], row["address"], len(row["args"])) for row in rows] == expected != []


@pytest.mark.parametrize(
    ("definition", "said"),
    [
        ("usdt:shop:sael", "try: shop:sale"),
        ("usdt:store:refund", "try: shop:refund"),
        ("usdt:shop:refund arg1", "it has 1"),
        ("usdt:./app:shop:sale", "-x ./app usdt:shop:sale"),
    ],
)
def test_a_mistake_gets_advice(cli, definition, said):
    assert said in cli("sites", "-x", hooks_program(), definition, status=None).stderr
