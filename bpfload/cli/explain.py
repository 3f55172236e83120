"""bpfload explain"""

from __future__ import annotations

import argparse

from bpfload import api
from bpfload.cli.objects import add_plan_arguments, plan_options
from bpfload.cli.output import CommandLineError, open_output, show_progress
from bpfload.explain.dot import draw
from bpfload.explain.text import explain
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import scope_of
from bpfload.planner import planner

EXAMPLES = """\
bpfload explain opens.bpf.c
bpfload explain --arch arm64 --vmlinux vmlinux-arm64 opens.bpf.c
bpfload explain --dot --only on_open opens.bpf.o | dot -Tsvg > opens.svg
sudo bpfload explain --jit opens.bpf.o"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("object", metavar="OBJ", help="a .o, or a .c or .s to build")
    parser.add_argument("--arch", help="plan for x86_64 or arm64; by default for this machine")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--dot", action="store_true", help="draw the control flow, for Graphviz")
    text = "load it, and show the verifier's rewrite and the machine code (needs root)"
    view.add_argument("--jit", action="store_true", help=text)
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("-a", "--no-guard", action="store_true", help="leave out the scope guard")
    scope.add_argument("--cgroup", metavar="PATH", help="show the guard for a cgroup")
    add_plan_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the results to FILE")
    parser.set_defaults(json=False)


def run(args: argparse.Namespace) -> int:
    show_progress()
    target = live_target(btf=args.btf, vmlinux=args.vmlinux, arch=args.arch)
    if args.jit and target.arch != live_target().arch:
        raise CommandLineError("--jit shows this kernel's work, and --arch names another's")
    scope = scope_of(args.no_guard, args.cgroup)
    options = api.plan_options(args.object, scope, attaching=args.jit, **plan_options(args))
    plan = planner.plan(api.read(args.object, arch=target.arch.name), target, options)
    api.warn_of(plan)
    if args.jit:
        from bpfload.explain.jit import kernel_code

        lines = explain(plan, kernel_code(plan))
    else:
        lines = draw(plan) if args.dot else explain(plan, {})
    with open_output(args) as out:
        out.lines(lines)
    return 0
