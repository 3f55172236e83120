"""The arguments that `probe` and `sites` share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from bpfload.cli.objects import add_kernel_arguments

if TYPE_CHECKING:
    from bpfload.lang.model import Probe


def add_definition_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "definitions",
        nargs="+",
        metavar="'POINT ARG...'",
        help="FUNC, FUNC:LINE, FUNC+OFFSET, FUNC%%return, FILE:LINE or 0xADDRESS; then variables "
        "such as n, p->next->id, *p, s:string, $params, $vars or $retval",
    )
    place = parser.add_mutually_exclusive_group()
    text = "the program or library to probe, in place of the kernel"
    place.add_argument("-x", "--exec", dest="binary", metavar="BINARY", help=text)
    place.add_argument("-m", "--module", metavar="NAME", help="the kernel module to probe")
    text = "give the values that may be wrong, too, as doubtful=yes; does for one definition"
    parser.add_argument("--doubtful", action="store_true", help=text)
    add_kernel_arguments(parser)


def probes_of(args: argparse.Namespace) -> list[Probe]:
    from bpfload.lang.definitions import parse_definition

    probes = [
        parse_definition(text, binary=args.binary, module=args.module) for text in args.definitions
    ]
    return [probe._replace(doubtful=probe.doubtful or args.doubtful) for probe in probes]
