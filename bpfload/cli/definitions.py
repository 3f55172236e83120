"""The arguments that `probe` and `sites` share."""

from __future__ import annotations

import argparse

from bpfload.cli.objects import add_kernel_arguments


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
