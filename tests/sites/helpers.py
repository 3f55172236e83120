"""Runs a program under probes, and builds the matrix program in each of its ways."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from unittest import mock

import support
from bpfload.formats.abi import arch
from bpfload.kernel.host.target import live_target
from bpfload.lang.definitions import parse_definition
from bpfload.query.request import Request
from bpfload.query.watch import Query
from bpfload.sites.resolve import Resolver, resolve
from bpfload.target import Target

HERE = Path(__file__).parent
OUT_OF_REACH = "-ffile-prefix-map=/=/nowhere/"  # so that bpfload cannot read the source
BUILDS = [
    *(
        f"{compiler} -O{level} -gdwarf-{version}"
        for compiler in ("gcc", "clang")
        for level in range(4)
        for version in (4, 5)
    ),
    "gcc -O2 -flto",
    "clang -O2 -flto -fuse-ld=lld",
    "gcc -Os -no-pie",
    "gcc -O2 -static",
    "gcc -O2 -mforce-drap -mstackrealign",
    "gcc -O2 -fno-omit-frame-pointer -fstack-protector-strong -fcf-protection",
    "clang-19 -O2 -fno-omit-frame-pointer",
]


def build(source, how="gcc -O2", *flags, **options):
    """`how` is a compiler and its flags."""
    compiler, *own = how.split()
    return support.compile_native(source, *own, *flags, compiler=compiler, base=HERE, **options)


def expected(*command):
    """What a program says that each probe must see: {definition: [values of each hit]}."""
    hits = defaultdict(list)
    for line in subprocess.check_output(command, text=True).splitlines():
        definition, *values = json.loads(line)
        hits[definition].append(values)
    return dict(hits)


def observe(binary, definitions, command=None, target=None, allow_missing=False):
    """What the probes do see, in the same form. A missing value is None."""
    probes = [
        parse_definition(d, binary=binary and str(binary))._replace(name=d) for d in definitions
    ]
    hits = {definition: [] for definition in definitions}
    request, target = Request(probes), target or live_target()
    with mock.patch.dict(Resolver.resolve.__kwdefaults__, allow_missing=allow_missing):
        watch = Query(request, target)
    with watch, open(os.devnull, "w") as nowhere:
        running = watch.spawn(command or [binary], stdout=nowhere)
        seen = [hit for batch in watch.batches() for hit in batch]
        assert running.wait() == 0
        assert watch.lost == 0
    for hit in seen:
        hits[hit.place.probe].append(list(hit.args.values()))
    return hits


def resolution(binary, definition, target=None, **options):
    """Needs no root, and takes a binary of either architecture."""
    probe = parse_definition(definition, binary=binary and str(binary))
    return resolve(probe, target or Target(arch.X86_64), **{"attaching": False} | options)


def sites(binary, definition, target=None, **options):
    return resolution(binary, definition, target, **options).sites


def locations(binary, definition, target=None, **options):
    found = sites(binary, definition, target, **options)
    return [[fetch.location for fetch in site.fetches] for site in found]
