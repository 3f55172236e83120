"""bpfload sites: where a probe lands, and what can be had there. Needs no root."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bpfload.cli.common import positive
from bpfload.cli.definitions import add_definition_arguments
from bpfload.cli.output import Output, add_output_arguments, note, open_output, show_progress
from bpfload.errors import CommandLineError
from bpfload.table import table

if TYPE_CHECKING:
    from bpfload.lang.model import Fetch
    from bpfload.query.sites import FoundSite
    from bpfload.sites.catalogue import Offer
    from bpfload.sites.survey import FunctionLines

EXAMPLES = """\
bpfload sites -x ./app
bpfload sites 'sched:*'
bpfload sites -x ./app 'handle r->id'
bpfload sites -x ./app server.c:42 --vars
bpfload sites --vmlinux ./vmlinux vfs_read --lines"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_definition_arguments(parser, optional=True)
    parser.add_argument("--vars", action="store_true", help="list every variable at each site")
    parser.add_argument("--lines", action="store_true", help="list the lines that can be probed")
    text = "look for BINARY as this process sees it"
    parser.add_argument("-p", "--pid", type=positive(int), help=text)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bpfload.kernel.host.target import live_target
    from bpfload.lang.definitions import parse_definition
    from bpfload.query.sites import find_lines, find_points, find_sites

    probes = [parse_definition(d, binary=args.binary, module=args.module) for d in args.definitions]
    probes = [probe._replace(doubtful=probe.doubtful or args.doubtful) for probe in probes]
    if not probes and (args.vars or args.lines):
        raise CommandLineError("--vars and --lines need a point", remedy="a function, or a glob")
    show_progress()
    target = live_target(btf=args.btf, vmlinux=args.vmlinux, pid=args.pid)
    with open_output(args) as output:
        if not probes:
            program = f"/proc/{args.pid}/exe" if args.pid and not args.module else None
            offers = list(find_points(target, binary=args.binary or program, module=args.module))
            output.results(map(_offer_row, offers), map(_offer_line, offers))
        for probe in probes:
            for function in find_lines(probe, target) if args.lines else ():
                _print_lines(output, function)
            if args.vars or not args.lines:
                sites = find_sites(probe, target, variables=args.vars)
                for assumption in sites[0].assumptions if sites else ():
                    note(f"assuming that {assumption}")
                lines = (line for found in sites for line in _site_lines(found))
                output.results(map(_site_row, sites), lines)
    return 0


def _offer_row(offer: Offer) -> dict[str, object]:
    arguments = [{"name": name, "type": type_} for name, type_ in offer.args or ()]
    return {"kind": "point", **offer._asdict(), "args": None if offer.args is None else arguments}


def _offer_line(offer: Offer) -> str:
    if offer.args is None:
        return offer.point
    declared = (type_ + ("" if type_.endswith("*") else " ") + name for name, type_ in offer.args)
    result = "" if offer.returns in (None, "void") else f" -> {offer.returns}"
    return f"{offer.point}  ({', '.join(declared)}){result}"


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
    }  # fmt: skip


def _site_lines(found: FoundSite) -> Iterator[str]:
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
    yield "  ".join(words)
    if found.return_probe:
        yield f"    seen by {found.return_probe}"
    yield from (f"    [count may be short: {reason}]" for reason in site.may_be_short)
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
