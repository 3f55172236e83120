"""bpfload sites: where a probe lands, and what can be had there. Needs no root."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bpfload.cli.common import positive
from bpfload.cli.definitions import add_definition_arguments, probes_of
from bpfload.cli.output import Output, add_output_arguments, note, open_output, show_progress, warn

if TYPE_CHECKING:
    from bpfload.lang.model import Fetch, Probe, Site
    from bpfload.planner.return_probes import ReturnProbe
    from bpfload.target import Target

EXAMPLES = """\
bpfload sites -x ./app 'handle r->id'
bpfload sites -x ./app server.c:42 --vars
bpfload sites --vmlinux ./vmlinux vfs_read --lines"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_definition_arguments(parser)
    parser.add_argument("--vars", action="store_true", help="list every variable at each site")
    parser.add_argument("--lines", action="store_true", help="list the lines that can be probed")
    text = "look for BINARY as this process sees it"
    parser.add_argument("-p", "--pid", type=positive(int), help=text)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bpfload.kernel.host.target import live_target
    from bpfload.planner.return_probes import return_probes

    probes = probes_of(args)
    show_progress()
    target = live_target(btf=args.btf, vmlinux=args.vmlinux, pid=args.pid)
    with open_output(args) as output:
        for probe in probes:
            if args.lines:
                _lines(output, probe, target)
            if args.vars or not args.lines:
                found = _sites(probe, target, args.vars)
                returns = return_probes([site for site, _ in found], target)
                for (site, fetches), how in zip(found, returns, strict=True):
                    (_site_row if output.json else _site_lines)(output, site, fetches, how)
    return 0


def _sites(
    probe: Probe, target: Target, everything: bool
) -> Sequence[tuple[Site, Sequence[Fetch]]]:
    from bpfload.sites.resolve import resolve
    from bpfload.sites.survey import variables

    if everything:
        return variables(probe, target)
    resolution = resolve(probe, target, attaching=False)
    for warning in resolution.warnings:
        warn(warning)
    for assumption in resolution.assumptions:
        note(f"assuming that {assumption}")
    return [(site, site.fetches) for site in resolution.sites]


def _site_row(
    output: Output, site: Site, fetches: Sequence[Fetch], how: ReturnProbe | None
) -> None:
    arguments = [
        {"name": f.name, "type": str(f.type), "location": f.location, "reason": f.reason or None}
        for f in fetches
    ]
    output.row(
        "site", function=site.function, address=site.address, file=site.file, line=site.line,
        args=arguments, symbol=site.symbol, symbol_offset=site.symbol_offset, caller=site.caller,
        may_be_short=list(site.may_be_short), may_be_over=list(site.may_be_over),
        return_probe=how and how.kind, tail_calls=list(how.tail_calls) if how else [],
        may_end_unseen=bool(how and how.may_end_unseen),
    )  # fmt: skip


def _site_lines(
    output: Output, site: Site, fetches: Sequence[Fetch], how: ReturnProbe | None
) -> None:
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
    output.line("  ".join(words))
    if how:
        output.line(f"    seen by {how}")
    for direction, reasons in (("short", site.may_be_short), ("over", site.may_be_over)):
        for reason in reasons:
            output.line(f"    [count may be {direction}: {reason}]")
    output.table([], ([f.name, f.type, _location_text(f)] for f in fetches), indent="    ")


def _location_text(fetch: Fetch) -> str:
    if fetch.location is None:
        return f"no value: {fetch.reason}"
    return f"{fetch.location}  [may be wrong: {fetch.doubt}]" if fetch.doubt else fetch.location


def _lines(output: Output, probe: Probe, target: Target) -> None:
    from bpfload.sites.spots import source_text
    from bpfload.sites.survey import lines

    for function, file, declared, numbers in lines(probe, target):
        source, usable = source_text.lines_of(file), set(numbers)
        if not output.json:
            output.line(f"{function}  {file}:{declared}")
        shown = range(min(declared, *numbers), max(numbers) + 1) if source and numbers else numbers
        rows = []
        for number in shown[: max(len(source), len(numbers))]:
            text = source[number - 1] if 0 < number <= len(source) else None
            point = f"{os.path.basename(file)}:{number}"
            if not output.json:
                rows.append([point if number in usable else "", (text or "").expandtabs()])
            elif number in usable:
                output.row(
                    "line", function=function, file=file, line=number, point=point, text=text
                )
        output.table([], rows, indent="    ")
