"""bpfload explain"""

from __future__ import annotations

import argparse
from typing import Any

from bpfload.api.explain import explain_programs
from bpfload.cli.definitions import advising
from bpfload.cli.objects import plan_options
from bpfload.cli.output import open_output, show_progress
from bpfload.cli.subjects import add_subject_arguments, definition_options, objects_of

EXAMPLES = """\
bpfload explain opens.bpf.c
bpfload explain -x ./app 'handle r->id' --if 'r->size > 100'
bpfload explain --arch arm64 --vmlinux vmlinux-arm64 opens.bpf.c
bpfload explain --dot --only on_open opens.bpf.o | dot -Tsvg > opens.svg
sudo bpfload explain --jit opens.bpf.o"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="plan for x86_64 or arm64; by default for this machine")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--dot", action="store_true", help="draw the control flow, for Graphviz")
    text = "load it, and show the verifier's rewrite and the machine code (needs root)"
    view.add_argument("--jit", action="store_true", help=text)
    text = "also show the instructions of the programs that support the session"
    parser.add_argument("--support", action="store_true", help=text)
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("-a", "--no-guard", action="store_true", help="leave out the scope guard")
    scope.add_argument("--cgroup", metavar="PATH", help="show the guard for a cgroup")
    add_subject_arguments(parser, "a .o, a .c or .s to build, several to link, or a script (.py)")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the results to FILE")
    parser.set_defaults(json=False)


def run(args: argparse.Namespace) -> int:
    show_progress()
    view = "jit" if args.jit else "dot" if args.dot else "text"
    options: dict[str, Any] = {"view": view, "support": args.support}
    options |= {"system_wide": args.no_guard, "cgroup": args.cgroup}
    if paths := objects_of(args):
        options |= {"arch": args.arch, "btf": args.btf, "vmlinux": args.vmlinux}
        options |= {"command": args.command, "pid": args.pid}
        lines = explain_programs(paths, **options, **plan_options(args))
    else:
        from bpfload.query.explain import explain_probe

        with advising(args.subjects):
            lines = explain_probe(*args.subjects, **options, **definition_options(args))
    with open_output(args) as out:
        out.lines(lines)
    return 0
