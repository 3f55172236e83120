"""bpfload sites: where a probe lands, and what can be had there. Needs no root."""

from __future__ import annotations

import argparse
import os
from collections.abc import Container, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from bpfload.cli.common import positive
from bpfload.cli.definitions import add_definition_arguments, advising
from bpfload.cli.output import Output, add_output_arguments, note, open_output, show_progress
from bpfload.errors import CommandLineError, ResolveError
from bpfload.table import table

if TYPE_CHECKING:
    from bpfload.lang.model import Fetch, Probe
    from bpfload.query.sites import FoundSite
    from bpfload.sites.catalogue import Offer
    from bpfload.sites.survey import FunctionLines
    from bpfload.target import Target

EXAMPLES = """\
bpfload sites -x ./app
bpfload sites -l '*openat*'
bpfload sites 'sched:*'
bpfload sites -x ./app 'handle r->id'
bpfload sites -x ./app server.c:42 --vars
bpfload sites --vmlinux ./vmlinux vfs_read --lines"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_definition_arguments(parser, optional=True)
    text = "take globs, and give a line for each function, tracepoint or mark that fits"
    parser.add_argument("-l", "--list", action="store_true", help=text)
    parser.add_argument("--vars", action="store_true", help="list every variable at each site")
    parser.add_argument("--lines", action="store_true", help="list the lines that can be probed")
    text = "look for BINARY as this process sees it"
    parser.add_argument("-p", "--pid", type=positive(int), help=text)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bpfload.kernel.host.target import live_target
    from bpfload.lang.definitions import parse_definition

    is_list = args.list or not args.definitions
    if is_list and (args.vars or args.lines):
        raise CommandLineError("--vars and --lines need a point", remedy="a function, without -l")
    texts = () if is_list else args.definitions
    probes = [parse_definition(text, binary=args.binary, module=args.module) for text in texts]
    show_progress()
    target = live_target(btf=args.btf, vmlinux=args.vmlinux, pid=args.pid)
    with open_output(args) as output, advising(args.definitions):
        for glob in (args.definitions or ["*"]) if is_list else ():
            _print_points(output, glob, target, args)
        for probe in probes:
            _print_sites(
                output, probe._replace(doubtful=probe.doubtful or args.doubtful), target, args
            )
    return 0


def _print_points(output: Output, glob: str, target: Target, args: argparse.Namespace) -> None:
    from bpfload.query.sites import find_points

    offers = find_points(glob, target, binary=args.binary, module=args.module)
    if not offers:
        owner = args.binary or args.module or (f"process {args.pid}" if args.pid else "the kernel")
        if glob == "*":
            cause = "it has no symbols of functions, no debug info and no USDT marks"
            raise ResolveError(f"{owner} names nothing to probe", cause, "its debug package")
        wider = f"*{glob.strip('*')}*"
        remedy = f"'{wider}'" if wider != glob else "a shorter part of the name"
        if wider == glob and "::" not in glob and "*" in glob.strip("*"):
            remedy += "; or a `::` before the last part, if the others are a class or a namespace"
        raise ResolveError(f"nothing in {owner} fits {glob!r}", remedy=remedy)
    output.results(map(_offer_row, offers), map(_offer_line, offers))


def _print_sites(output: Output, probe: Probe, target: Target, args: argparse.Namespace) -> None:
    from bpfload.query.sites import find_lines, find_sites

    for function in find_lines(probe, target) if args.lines else ():
        _print_lines(output, function)
    if args.vars or not args.lines:
        sites = find_sites(probe, target, variables=args.vars)
        for assumption in sites[0].assumptions if sites else ():
            note(f"assuming that {assumption}")
        # What holds for all of a glob's sites is said once.
        reasons = [set(found.site.may_be_short) for found in sites]
        common = set.intersection(*reasons) if len(sites) > 1 else set()
        lines = chain(
            (line for found in sites for line in _site_lines(found, common)),
            (f"[each count may be short: {reason}]" for reason in sorted(common)),
        )
        output.results(map(_site_row, sites), lines)


def _offer_row(offer: Offer) -> dict[str, object]:
    arguments = [{"name": name, "type": type_} for name, type_ in offer.args or ()]
    return {"kind": "point", **offer._asdict(), "args": None if offer.args is None else arguments}


def _offer_line(offer: Offer) -> str:
    if offer.args is None:
        return offer.point
    declared = [*(_declaration(*each) for each in offer.args), *(["..."] if offer.variadic else [])]
    result = "" if offer.returns in (None, "void") else f" -> {offer.returns}"
    return f"{offer.point}  ({', '.join(declared)}){result}"


def _declaration(name: str, type_: str) -> str:
    element, bracket, lengths = type_.partition("[")
    if not (element and type_.endswith("]") and lengths[:1] in "]0123456789"):  # no array of C's
        element, bracket, lengths = type_, "", ""
    return element + ("" if element.endswith("*") else " ") + name + bracket + lengths


def _site_row(found: FoundSite) -> dict[str, object]:
    site, how = found.site, found.return_probe
    arguments = [
        {"name": f.name, "type": str(f.type), "location": f.location, "reason": f.reason or None}
        for f in site.fetches
    ]
    return {
        "kind": "site", "function": site.function, "address": site.address, "file": site.file,
        "line": site.line, "args": arguments, "symbol": site.symbol,
        "symbol_offset": site.symbol_offset, "caller": site.caller,
        "may_be_short": list(site.may_be_short), "may_be_over": list(site.may_be_over),
        "return_probe": how and how.kind, "tail_calls": list(how.tail_calls) if how else [],
        "may_end_unseen": bool(how and how.may_end_unseen),
        "entry_probe": found.entry_probe and found.entry_probe.kind,
        "cost": found.cost and found.cost.kind,
        "moved_by": found.cost.moved_by if found.cost else 0,
    }  # fmt: skip


def _site_lines(found: FoundSite, said: Container[str]) -> Iterator[str]:
    site = found.site
    words = [site.function + ("%return" if site.is_return else "")]
    if site.address:
        words.append(f"{site.address:#x}")
    if site.symbol and (site.symbol_offset or site.symbol != site.function):
        words.append(f"<{site.symbol}+{site.symbol_offset}>")
    if site.file:
        words.append(f"{site.file}:{site.line}" if site.line else site.file)
    if site.caller:
        words.append(f"inlined into {site.caller}")
        if site.call_file and site.call_line:
            words[-1] += f" at {os.path.basename(site.call_file)}:{site.call_line}"
    if found.cost:
        words.append(f"({found.cost})")
    yield "  ".join(words)
    if found.return_probe:
        yield f"    seen by {found.return_probe}"
    elif found.entry_probe and not (site.symbol_offset or site.caller):
        yield f"    seen by {found.entry_probe}"
    yield from (f"    [count may be short: {r}]" for r in site.may_be_short if r not in said)
    yield from (f"    [count may be over: {reason}]" for reason in site.may_be_over)
    yield from table([], ([f.name, f.type, _location_text(f)] for f in site.fetches), "    ")
    if site.condition:
        yield f"    if {site.condition.expression}: {_location_text(site.condition)}"


def _location_text(fetch: Fetch) -> str:
    if fetch.location is None:
        return f"no value: {fetch.reason}"
    return f"{fetch.location}  [may be wrong: {fetch.doubt}]" if fetch.doubt else fetch.location


def _print_lines(output: Output, found: FunctionLines) -> None:
    from bpfload.sites.spots import source_text

    function, file, declared, numbers = found
    source, usable = source_text.lines_of(file), set(numbers)
    shown = range(min(declared, *numbers), max(numbers) + 1) if source and numbers else numbers
    rows, cells = [], []
    for number in shown[: max(len(source), len(numbers))]:
        text = source[number - 1] if 0 < number <= len(source) else None
        point = f"{os.path.basename(file)}:{number}"
        cells.append([point if number in usable else "", (text or "").expandtabs()])
        if number in usable:
            place = {"function": function, "file": file, "line": number, "point": point}
            rows.append({"kind": "line", **place, "text": text})
    output.results(rows, [f"{function}  {file}:{declared}", *table([], cells, "    ")])
