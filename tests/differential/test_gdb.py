"""bpfload against gdb, on a private copy of the distribution's optimised glibc.

Both run the same program with the same addresses. gdb runs it twice, and what differs between
those runs, such as a random key, is left out. Run with -s to see the figures.
"""

import json
import os
import platform
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from bpfload.errors import ResolveError
from bpfload.kernel.host.target import live_target
from bpfload.lang.definitions import parse_definition
from bpfload.sites.resolve import resolve
from bpfload.sites.survey import variables
from support import require
from tests.differential.figures import outcome, report

pytestmark = pytest.mark.root

# The units that hold these are sampled.
FUNCTIONS = [
    "_int_malloc", "__vfprintf_internal", "__vfscanf_internal", "__printf_fp_l", "msort_with_tmp",
    "re_search_internal", "____strtod_l_internal", "____strtol_l_internal", "__mktime_internal",
    "__tsearch", "_getopt_internal_r", "internal_fnmatch", "__strftime_internal", "inet_pton6",
    "__strptime_internal", "_IO_default_xsputn", "__random_r", "__tz_convert",
]  # fmt: skip
NAMED_POINTS = [
    "_int_malloc", "_int_free", "tcache_put", "unlink_chunk", "alloc_perturb", "msort_with_tmp",
    "re_node_set_*", "re_string_*", "create_token_tree", "outstring_func", "round_and_return",
    "str_to_mpn", "ydhms_diff", "maybe_split_for_insert", "exchange", "_int_realloc:42",
]  # fmt: skip
HITS = 2  # of each site
ARGUMENTS = 64  # of one probe
NO_VALUE = ("optimized out", "unreadable")


class Bench:
    def __init__(self, folder, compile_native, cli):
        system = require(f"/lib/{platform.machine()}-linux-gnu/libc.so.6", "gdb", "setarch")
        self.folder, self.cli, self.target = folder, cli, live_target()
        self.library = str(shutil.copy(system, folder))
        program = compile_native("libc_workload.c", "-fno-builtin", "-Wl,-z,now,-rpath,$ORIGIN")
        self.program = str(shutil.copy(program, folder / "workload"))

    def gdb(self, **request):
        """Each site, with the values on which two runs agree."""
        first, second = self._gdb_once(request), self._gdb_once(request)
        for site, again in zip(first, second, strict=True):
            for hit, other in zip(site["hits"], again["hits"], strict=True):
                for name in [name for name in hit if hit[name] != other.get(name)]:
                    del hit[name]
        return first

    def _gdb_once(self, request):
        output = self.folder / "gdb.json"
        output.unlink(missing_ok=True)
        request |= {"library": self.library, "hits": HITS, "output": str(output)}
        script = Path(__file__).with_name("gdb_oracle.py")
        done = subprocess.run(
            ["gdb", "-q", "-nx", "-batch", "-x", script, self.program],
            env=os.environ | {"ORACLE": json.dumps(request), "DEBUGINFOD_URLS": ""},
            capture_output=True,
            text=True,
        )
        assert output.exists(), done.stderr
        return json.loads(output.read_text())

    def resolve(self, definition):
        probe = parse_definition(definition, binary=self.library)
        return resolve(probe, self.target, allow_missing=True).sites

    def variables(self, address, names):
        probe = parse_definition(hex(address), binary=self.library)
        ((site, fetches),) = variables(probe, self.target)
        assert site.address == address
        found = {fetch.name: fetch for fetch in fetches}
        # The list leaves out artificial variables, and where inlined functions meet, all but one's.
        for name in set(names) - found.keys():
            with suppress(ResolveError):
                found[name] = self.resolve(f"{address:#x} {name}")[0].fetches[0]
        return found

    def fetches(self, address, expressions, scope):
        """By expression; None where the variable is not in `scope`."""
        known = [e for e in expressions if re.match(r"\w+", e)[0] in scope]
        (site,) = self.resolve(" ".join([hex(address), *known]))
        return dict.fromkeys(expressions) | dict(zip(known, site.fetches, strict=True))

    def hits(self, definitions):
        """The rows of each probe, from the point at which gdb starts to watch."""
        result = self.cli(
            "probe", "--json", "-x", self.library, "--buffer-size", 64 << 20,
            f"exec={self.program};begin=begin", *definitions,
            "--", "setarch", "-R", "env", "-i", self.program,
        )  # fmt: skip
        assert not result.rows("lost")
        rows, found = result.rows("hit"), defaultdict(list)
        for row in rows[[row["probe"] for row in rows].index("begin") + 1 :]:
            found[row["probe"]].append(row)
        return found


@pytest.fixture(scope="module")
def bench(tmp_path_factory, compile_native, cli):
    return Bench(tmp_path_factory.mktemp("glibc"), compile_native, cli)


def chunks(items):
    return [items[at : at + ARGUMENTS] for at in range(0, len(items), ARGUMENTS)]


def as_number(value, type_):
    if isinstance(value, str):
        return next(number for number, name in type_.enumerators.items() if name == value)
    return value


def judge(theirs, ours, fetch, tally, differences, where):
    if ours is None:
        tally["neither has a value" if theirs in NO_VALUE else "only gdb has a value"] += 1
        if theirs not in NO_VALUE:
            tally[f"  {'the read failed' if fetch and fetch.location else outcome(fetch)}"] += 1
    elif theirs == NO_VALUE[0] and fetch.location == str(ours):
        tally["only bpfload has a value, a constant"] += 1
    elif theirs == as_number(ours, fetch.type):
        tally["equal"] += 1
    else:
        differences.append(f"{where}: gdb {theirs}, bpfload {ours} from {fetch.location}")


@pytest.mark.parametrize("sites", [250, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.timeout(1800)
def test_variables_at_sampled_addresses(bench, sites):
    sample = bench.gdb(functions=FUNCTIONS, seed=1, sites=sites)
    pairs, live, differences = Counter(), Counter(), []
    probes, definitions = {}, []
    for site in sample:
        scope = bench.variables(site["address"], site["scope"])
        pairs.update(outcome(scope.get(name)) for name in site["scope"])
        for expressions in chunks(sorted({name for hit in site["hits"] for name in hit})):
            name, fetches = f"p{len(probes)}", bench.fetches(site["address"], expressions, scope)
            probes[name] = site, fetches
            words = [
                f"a{n}={expression}{':x64' if fetch.type.kind == 'pointer' else ''}"
                for n, (expression, fetch) in enumerate(fetches.items())
                if fetch and fetch.location
            ]
            definitions.append(" ".join([f"{name}={site['address']:#x}", *words]))
    hits = bench.hits(definitions)
    for name, (site, fetches) in probes.items():
        rows = hits[name][:HITS]
        assert len(rows) == len(site["hits"]), hex(site["address"])
        for theirs, row in zip(site["hits"], rows, strict=True):
            for n, (expression, fetch) in enumerate(fetches.items()):
                if expression in theirs:
                    where = f"{site['address']:#x} {site['function']} {expression}"
                    ours = row["args"].get(f"a{n}")
                    judge(theirs[expression], ours, fetch, live, differences, where)

    report(f"{len(sample)} sites; (site, variable) pairs", pairs)
    report("live values", live)
    assert not differences, "\n".join(differences)
    assert pairs.total() > 2000 and live["equal"] > 500
    assert not live[f"  {outcome(None)}"]
    assert live["equal"] > 9 * live["only gdb has a value"]


def test_parameters_at_the_sites_that_bpfload_picks(bench):
    """Entries, clones and inlined copies, including probes that were moved to find a value."""
    sites = {
        (f"p{n}", site.address, site.function): site
        for n, point in enumerate(NAMED_POINTS)
        for site in bench.resolve(f"{point} $params")
    }
    seen = {site["address"]: site for site in bench.gdb(addresses=sorted({a for _, a, _ in sites}))}
    rows = defaultdict(list)
    hits = bench.hits([f"p{n}={point} $params" for n, point in enumerate(NAMED_POINTS)])
    for row in (row for found in hits.values() for row in found):
        rows[row["probe"], row["address"], row["function"]].append(row)

    live, differences = Counter(), []
    for key, site in sites.items():
        theirs = seen[site.address]
        assert len(rows[key][:HITS]) == len(theirs["hits"]), str(site)
        if theirs["function"] != site.function:  # gdb looks into a deeper inlined function
            continue
        for values, row in zip(theirs["hits"], rows[key], strict=False):
            for fetch in site.fetches:
                is_text = fetch.type.kind == "pointer" and fetch.type.target.is_char
                # A query leaves out what only another function of the glob has as a parameter.
                is_shown = fetch.source is not None or fetch.name in row["args"]
                if fetch.name in values and is_shown and not is_text:
                    ours, where = row["args"][fetch.name], f"{site} {fetch.name}"
                    judge(values[fetch.name], ours, fetch, live, differences, where)
    report("live parameters", live)
    assert not differences, "\n".join(differences)
    assert live["equal"] > 100
