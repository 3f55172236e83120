"""bpfload record."""

from __future__ import annotations

import argparse
import mmap
import re
import sys
from typing import TYPE_CHECKING, Any

from bpfload.cli import common, objects
from bpfload.cli.output import Output, note, show_progress, warn
from bpfload.errors import CommandLineError
from bpfload.record import options as defaults

if TYPE_CHECKING:
    from bpfload.planner.plan import Plan

EXAMPLES = """\
bpfload record -g --off-cpu -- ./app
bpfload record -g -p 1234 --duration 10
bpfload record -e opens.bpf.c -- make"""


def configure(parser: argparse.ArgumentParser) -> None:
    count, add = common.positive(int), parser.add_argument
    add("-o", "--output", default=defaults.OUTPUT, metavar="FILE", help="default: %(default)s")
    text = "an object whose hits to record, or an event to sample, such as page-faults"
    add("-e", "--event", action="append", default=[], metavar="OBJ|EVENT", help=text)
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("-F", "--freq", type=count, metavar="HZ", help=f"default: {defaults.FREQUENCY}")
    rate("-c", "--count", type=count, metavar="N", help="take a sample every N events instead")
    text = "record call chains, unwinding user stacks by .eh_frame"
    add("-g", dest="call_graph", action="store_const", const="dwarf", help=text)
    text = f"unwind by frame pointers, or from a copy of the stack ({defaults.STACK_SIZE} bytes)"
    add("--call-graph", metavar="fp|dwarf[,BYTES]", help=text)
    text = "leave out Python frames, and so the BPF program that each sample runs"
    add("--no-python", dest="python", action="store_false", help=text)
    add("-m", "--mmap-pages", type=count, metavar="N", help="the size of each CPU's buffer")
    add("--kallsyms", metavar="FILE", help="where to look for BPF trampolines and dispatchers")
    text = "keep no copies of the sampled files"
    add("-N", "--no-buildid-cache", dest="cache", action="store_false", help=text)
    add("-q", "--quiet", action="store_true", help="print no summary")
    add("--explain", action="store_true", help="show the BPF programs, and record nothing")

    add = parser.add_argument_group("time off the CPU").add_argument
    add("--off-cpu", action="store_true", help="record where tasks wait, why, and who wakes them")
    text = "shorter waits are summed by stack (default: %(default)g)"
    default = 1000 * defaults.OFF_CPU_THRESHOLD
    add("--off-cpu-thresh", type=float, default=default, metavar="MS", help=text)
    text = "how many sums the kernel keeps for --call-graph fp (default: %(default)s)"
    add("--off-cpu-stacks", type=count, default=defaults.OFF_CPU_STACKS, metavar="N", help=text)
    text = "how many threads may wait at once (default: %(default)s)"
    add("--off-cpu-tasks", type=count, default=defaults.OFF_CPU_TASKS, metavar="N", help=text)
    objects.add_plan_arguments(parser)
    common.add_target_arguments(parser, no_guard=True)


def run(args: argparse.Namespace) -> int:
    from bpfload.kernel.ending import Ending
    from bpfload.record.recorder import Recorder

    if not args.explain:
        common.require_target(args)
    tracee = common.tracee_of(args)
    show_progress()
    recorder = Recorder(args.output, **_options(args), **objects.plan_options(args))
    if args.explain:
        return _explain(recorder.plan)
    with recorder, Ending(tracee, args.duration, signals=True) as ending:
        ending.start(recorder)
        recorder.wait()
        ending.stop()
        if not args.quiet:
            size = f"{recorder.size / 1e6:.3f} MB"
            note(f"wrote {recorder.samples} samples to {args.output} ({size})")
        return ending.exit_status()


def _explain(plan: Plan | None) -> int:
    from bpfload.explain.text import explain

    if not plan:
        raise CommandLineError("sampling needs no BPF program", remedy="-e OBJ, --off-cpu or -g")
    for warning in plan.warnings:
        warn(warning)
    Output(sys.stdout).lines(explain(plan, {}))
    return 0


def _options(args: argparse.Namespace) -> dict[str, Any]:
    wanted = re.fullmatch(r"fp|dwarf(?:,(\d{1,9}))?|", args.call_graph or "")
    stack_size = int(wanted[1] or defaults.STACK_SIZE) if wanted else 0
    if not 0 < stack_size <= defaults.LARGEST_STACK_SIZE:
        remedy = f"fp, dwarf, or dwarf,BYTES with {defaults.LARGEST_STACK_SIZE} at most"
        raise CommandLineError(f"cannot use --call-graph {args.call_graph}", remedy=remedy)
    return {
        "events": args.event,
        "frequency": args.freq,
        "period": args.count,
        "call_graph": args.call_graph.partition(",")[0] if args.call_graph else None,
        "stack_size": stack_size,
        "off_cpu": args.off_cpu,
        "off_cpu_threshold": args.off_cpu_thresh / 1000,
        "off_cpu_stacks": args.off_cpu_stacks,
        "off_cpu_tasks": args.off_cpu_tasks,
        "buffer_size": args.mmap_pages and args.mmap_pages * mmap.PAGESIZE,
        "kallsyms": args.kallsyms,
        "cache": args.cache,
        "python": args.python,
        "system_wide": args.system_wide,
        "cgroup": args.cgroup,
        "guard": not args.no_guard,
        "btf": args.btf,
        "vmlinux": args.vmlinux,
        "pid": args.pid,
        "command": args.command,
    }
