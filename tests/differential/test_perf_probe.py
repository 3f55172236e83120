"""bpfload against `perf probe`, on a guest's kernel. Run with -s to see the figures.

perf picks the sites and variables in a source file. Its kprobe events and bpfload's probes then
sit on the same addresses at the same time, so every hit must give both the same values.
"""

import os
import re
import subprocess
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from bpfload.errors import ResolveError
from bpfload.formats.abi.arch import X86_64
from bpfload.kernel.host.target import live_target
from bpfload.lang.definitions import parse_definition
from bpfload.sites.resolve import resolve
from bpfload.sites.survey import variables
from bpfload.target import Target
from support.compilers import perf_definitions
from tests.differential.figures import outcome, report

TRACING = Path("/sys/kernel/tracing")
FIRST = "fs/read_write.c"
SWEEP = ["fs/namei.c", "fs/open.c", "fs/file.c", "fs/pipe.c", "fs/splice.c", "mm/mmap.c"]


def perf_sites(vmlinux, source):
    """Each place as symbol+offset, with perf's fetch argument for each variable."""
    listing = perf_definitions(vmlinux, f"e=*@{source} $vars")
    sites = defaultdict(dict)
    for _, place, *arguments in map(str.split, listing.splitlines()):
        for name, fetch in (argument.split("=") for argument in arguments):
            # Two scopes that start at one address may each have a variable of that name.
            sites[place][name] = fetch if sites[place].get(name, fetch) == fetch else None
    sites = {p: {n: f for n, f in found.items() if f} for p, found in sites.items()}
    return {place: found for place, found in sites.items() if found}


def our_fetches(place, names, target):
    """None for a name that is not in scope.

    Inside a function, perf's variables are those of an inlined call, and bpfload's, at
    FUNCTION+OFFSET, first the function's own. Names that both have are left out.
    """
    try:
        (_, own), *namesakes = variables(parse_definition(place), target)
    except ResolveError as error:
        assert "after start-up" in error.cause
        return {}
    if namesakes:  # perf does not say which of them it means
        return {}
    if place.endswith("+0"):
        return dict.fromkeys(names) | {fetch.name: fetch for fetch in own if fetch.name in names}
    found = {}
    for name in sorted(set(names) - {fetch.name for fetch in own}):
        probe, found[name] = parse_definition(f"{place} {name}"), None
        with suppress(ResolveError):
            found[name] = resolve(probe, target, allow_missing=True).sites[0].fetches[0]
    return found


@contextmanager
def kprobe_events(sites):
    """Yields the places that the kernel accepts, and later holds the values of each hit."""
    hits, instance = {}, TRACING / "instances/judge"
    events = dict(enumerate(sites))
    definitions = os.open(TRACING / "kprobe_events", os.O_WRONLY | os.O_APPEND)
    for number, place in events.items():
        arguments = " ".join(f"{name}={fetch}" for name, fetch in sites[place].items())
        with suppress(OSError):
            os.write(definitions, f"p:judge/e{number} {place} {arguments}\n".encode())
            hits[place] = []
    os.close(definitions)
    instance.mkdir()
    try:
        (instance / "events/judge/filter").write_text('comm == "judged"')
        (instance / "events/judge/enable").write_text("1")
        yield hits
        (instance / "tracing_on").write_text("0")
        for number, text in re.findall(r": e(\d+): \(.*?\)(.*)", (instance / "trace").read_text()):
            hits[events[int(number)]].append(dict(word.split("=") for word in text.split()))
    finally:
        instance.rmdir()
        (TRACING / "kprobe_events").write_text("")


@pytest.mark.parametrize(
    "sources", [[FIRST], pytest.param([FIRST, *SWEEP], marks=pytest.mark.slow)]
)
@pytest.mark.timeout(1800)
def test_locations_agree(sources, guest_kernel):
    """bpfload compiles what perf does, and at a function's entry from the same register."""
    target = Target(X86_64, debug_files={None: str(guest_kernel.vmlinux)})
    pairs, differences = Counter(), []
    for source in sources:
        for place, theirs in perf_sites(guest_kernel.vmlinux, source).items():
            for name, fetch in our_fetches(place, list(theirs), target).items():
                pairs[outcome(fetch)] += 1
                register = place.endswith("+0") and re.search(r"%\w+", theirs[name])
                if fetch and fetch.location and register and register[0] not in fetch.location:
                    differences.append(f"{place} {name}: {theirs[name]}, and {fetch.location}")
    report("(site, variable) pairs for which perf has a location", pairs)
    assert not differences, "\n".join(differences)
    assert pairs["compiled"] > 0.8 * pairs.total() > 100


@pytest.mark.guest("6.1")
@pytest.mark.parametrize(
    ("source", "symbols"),
    [
        (FIRST, r"(vfs_(read|write)v?|ksys_read|rw_verify_area|do_iter_\w+|generic_write_\w+)\+"),
        *(pytest.param(name, "", marks=pytest.mark.slow) for name in (FIRST, *SWEEP)),
    ],
)
@pytest.mark.timeout(1800)
def test_values_agree(source, symbols, guest_kernel, compile_native, cli):
    workload, target = compile_native("kernel_workload.c", "-w"), live_target()
    sites = perf_sites(guest_kernel.vmlinux, source)
    sites = {place: found for place, found in sites.items() if re.match(symbols, place)}
    with kprobe_events(sites) as hits:
        subprocess.run(workload, check=True)
    reached = {place: sites[place] for place in hits if hits[place]}

    usable = {
        (place, name): fetch
        for place, names in reached.items()
        for name, fetch in our_fetches(place, list(names), target).items()
        if fetch and fetch.location and fetch.type.is_scalar
    }
    definitions = [
        " ".join([f"p{n}={place}", *(f"{v}={v}:x" for v in reached[place] if (place, v) in usable)])
        for n, place in enumerate(reached)
    ]
    with kprobe_events(reached) as hits:
        result = cli("probe", "--json", "--if", '$comm == "judged"', *definitions, "--", workload)

    live, differences = Counter(), []
    for n, place in enumerate(reached):
        ours = [row["args"] for row in result.rows("hit") if row["probe"] == f"p{n}"]
        assert len(ours) == len(hits[place]), place
        for mine, theirs in zip(ours, hits[place], strict=True):
            for name, value in mine.items():
                fetch = usable[place, name]
                if value == int(theirs[name], 0) % (1 << 8 * fetch.type.size):
                    live["equal"] += 1
                elif fetch.location.count("*(") > sites[place][name].count("("):
                    # perf follows only an expression's first operation. For a variable set to
                    # file->f_mapping->host, it gives file->f_mapping.
                    live[f"perf stops short of {name} at {place}"] += 1
                else:
                    differences.append(
                        f"{place} {name}: perf {theirs[name]} from {sites[place][name]}, "
                        f"bpfload {value} from {fetch.location}"
                    )
    report(f"{source}: live values at {len(reached)} sites", live)
    assert not differences, "\n".join(differences)
    assert live["equal"] > max(100, 0.9 * live.total())
