"""bpfload check"""

from __future__ import annotations

import argparse

from bpfload.api.check import check
from bpfload.cli.objects import add_kernel_arguments, pairs
from bpfload.cli.output import add_output_arguments, open_output, report_error
from bpfload.errors import BpfError, CommandLineError
from bpfload.kernel.host.target import live_target

EXAMPLES = """\
bpfload check *.bpf.o
bpfload check -v probe.bpf.c
bpfload check slow_requests.py -- ./app"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("objects", nargs="*", metavar="OBJ", help="a .o, a .c or a script (.py)")
    text = "give a global variable its value before loading"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=text)
    parser.add_argument("-v", "--verbose", action="store_true", help="print the verifier's log")
    add_kernel_arguments(parser)
    add_output_arguments(parser)
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    if not args.objects:  # then -- only ends the flags
        args.objects, args.command = args.command, []
    if not args.objects:
        raise CommandLineError("name an object to check")
    target = live_target(btf=args.btf, vmlinux=args.vmlinux)
    constants = dict(pairs(args.set, "--set NAME=VALUE"))
    failed = False
    with open_output(args) as out:
        for path in args.objects:
            try:
                verdicts = check(path, target, constants=constants, command=args.command)
            except BpfError as unreadable:
                report_error(unreadable)
                failed = True
                continue
            for name, section, tag, error, skipped in verdicts:
                outcome = {"loaded": not error, "tag": tag, "error": error and str(error)}
                word = "skip" if skipped else "FAIL" if error else "ok"
                out.result(
                    "program",
                    {"object": path, "name": name, "section": section, **outcome},
                    f"{word:4}  {tag or '':16}  {path}: {name}",
                )
                if error and (args.verbose or not args.json):
                    out.flush()
                    report_error(error, verbose=args.verbose)
                failed |= error is not None and not skipped
    return int(failed)
