"""`bpfload sites`, which needs no root."""

import re
import subprocess
from pathlib import Path

import pytest

from support import require

SOURCE = Path(__file__).with_name("server.c").read_text().splitlines()


@pytest.fixture(scope="module")
def server(compile_native):
    return compile_native("server.c")


def line_of(text):
    return next(number for number, line in enumerate(SOURCE, 1) if text in line)


def test_a_site_is_where_nm_says(cli, server):
    symbols = subprocess.check_output([require("nm"), server], text=True)
    (site,) = cli("sites", "--json", "-x", server, "handle delta r->method").rows("site")
    assert site["address"] == int(re.search(r"(\w+) T handle\n", symbols)[1], 16)
    assert (site["function"], Path(site["file"]).name) == ("handle", "server.c")
    assert 0 <= site["line"] - line_of("long handle(") <= 3
    delta, method = site["args"]
    assert (delta["name"], delta["location"]) == ("delta", "%si")
    assert delta["type"].startswith("long")
    assert (method["type"], "%di" in method["location"]) == ("enum method", True)


def test_each_inlined_copy_is_listed(cli, server):
    rows = cli("sites", "--json", "-x", server, "note amount").rows("site")
    assert sorted(row["caller"] for row in rows) == ["step_one", "step_two"]
    text = cli("sites", "-x", server, "note amount").stdout
    assert "inlined into step_two" in text
    assert re.search(r"amount +int +.*%si", text)


def test_vars(cli, server):
    point = f"server.c:{line_of('sink = twice')}"
    (site,) = cli("sites", "--json", "--vars", "-x", server, point).rows("site")
    assert [arg["name"] for arg in site["args"]] == ["r", "delta", "name", "twice"]


def test_every_listed_line_can_be_probed(cli, server):
    rows = cli("sites", "--json", "--lines", "-x", server, "serve").rows("line")
    assert line_of("dispatch(&r, name)") in [row["line"] for row in rows]
    points = [row["point"] for row in rows]
    sites = cli("sites", "--json", "-x", server, *points).rows("site")
    assert {site["line"] for site in sites} == {row["line"] for row in rows}
    assert "dispatch(&r, name);" in cli("sites", "--lines", "-x", server, "serve").stdout


def test_another_machines_kernel(cli, mini_kernel):
    result = cli("sites", "--json", "--vmlinux", mini_kernel.vmlinux, "null_lseek offset")
    (site,) = result.rows("site")
    assert site["args"][0]["location"] in ("%si", "%x1")


def test_a_wrong_name_gets_close_matches(cli, server):
    assert "handle" in cli("sites", "-x", server, "handel", status=1).stderr
