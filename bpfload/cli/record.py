"""bpfload record."""

from __future__ import annotations

import argparse
import mmap
import os
import re
import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from bpfload.cli import common, objects
from bpfload.cli.ending import Ending, left_running
from bpfload.cli.files import OutputFile
from bpfload.cli.output import CommandLineError, note, show_progress
from bpfload.kernel.linux.fd import make_room
from bpfload.record.options import (
    DEFAULT_FREQUENCY,
    DEFAULT_STACK_SIZE,
    LARGEST_STACK_SIZE,
    RecordOptions,
)

if TYPE_CHECKING:
    from bpfload.kernel.runtime.process import Process
    from bpfload.kernel.session import Session
    from bpfload.record.recorder import Recorder

EXAMPLES = """\
bpfload record -g --off-cpu -- ./app
bpfload record -g -p 1234 --duration 10
bpfload record -e opens.bpf.c -- make"""

_DEFAULTS = RecordOptions()
_OUTPUT_EVENT = re.compile(r"bpf-output(?:/(?:[^/]*,)?name=([^,/]+)[^/]*/|/[^/]*/)?")


def configure(parser: argparse.ArgumentParser) -> None:
    count, add = common.positive(int), parser.add_argument
    add("-o", "--output", default=_DEFAULTS.output, metavar="FILE", help="default: %(default)s")
    text = "an object whose hits to record, or an event to sample, such as page-faults"
    add("-e", "--event", action="append", default=[], metavar="OBJ|EVENT", help=text)
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("-F", "--freq", type=count, metavar="HZ", help=f"default: {DEFAULT_FREQUENCY}")
    rate("-c", "--count", type=count, metavar="N", help="take a sample every N events instead")
    text = "record call chains, unwinding user stacks by .eh_frame"
    add("-g", dest="call_graph", action="store_const", const="dwarf", help=text)
    text = f"unwind by frame pointers, or from a copy of the stack ({DEFAULT_STACK_SIZE} bytes)"
    add("--call-graph", metavar="fp|dwarf[,BYTES]", help=text)
    add("-m", "--mmap-pages", type=count, metavar="N", help="the size of each CPU's buffer")
    add("--kallsyms", metavar="FILE", help="where to look for BPF trampolines and dispatchers")
    text = "keep no copies of the sampled files"
    add("-N", "--no-buildid-cache", dest="cache", action="store_false", help=text)
    add("-q", "--quiet", action="store_true", help="print no summary")

    add = parser.add_argument_group("time off the CPU").add_argument
    add("--off-cpu", action="store_true", help="record where tasks wait, why, and who wakes them")
    text = "shorter waits are summed by stack (default: %(default)g)"
    default = _DEFAULTS.threshold_ns / 1e6
    add("--off-cpu-thresh", type=float, default=default, metavar="MS", help=text)
    text = "how many sums the kernel keeps for --call-graph fp (default: %(default)s)"
    add("--off-cpu-stacks", type=count, default=_DEFAULTS.most_stacks, metavar="N", help=text)
    text = "how many threads may wait at once (default: %(default)s)"
    add("--off-cpu-tasks", type=count, default=_DEFAULTS.most_tasks, metavar="N", help=text)
    objects.add_plan_arguments(parser)
    common.add_target_arguments(parser, no_guard=True)


def run(args: argparse.Namespace) -> int:
    from bpfload.record.recorder import Recorder

    common.require_target(args)
    common.scope_of(args)
    sampled, outputs, source = _sort_events(args.event)
    if args.no_guard and args.off_cpu:
        raise CommandLineError("--no-guard would record every task's waits", remedy="-a does that")
    if not sampled and (args.freq or args.count or not source):
        sampled = [None]
    options = _options(args, sampled)
    make_room(sys.maxsize)  # each large binary is mapped, and holds a descriptor
    with ExitStack() as owned:
        recorder = owned.enter_context(closing(Recorder(options)))
        session = None
        if source or options.off_cpu:
            session = _load(recorder, source, outputs, args, owned)
        else:
            recorder.sources.map_rings(with_programs=False)
        file = owned.enter_context(OutputFile(options.output, args, keep_old=True))
        ending = owned.enter_context(Ending(args))
        process = _start(recorder, file.fileno(), session, args, owned)
        ending.watch(_Detacher(recorder), process, args.duration)
        file.begin()
        recorder.run(lambda: ending.due, process.fileno() if process else None)
        has_exited = process is not None and process.poll() is not None
        ending.stop()
        recorder.drain_all()
        if has_exited and not args.wait_all and (pids := recorder.survivors()):
            ending.gaps.append(left_running(pids))
        recorder.finish(ending.gaps)
        if not args.quiet:
            size = f"{recorder.size / 1e6:.3f} MB"
            note(f"wrote {recorder.sample_count} samples to {options.output} ({size})")
        return ending.exit_status()


class _Detacher:
    """A recorder as Ending's thread sees it. It knows survivors only once it has drained."""

    def __init__(self, recorder: Recorder) -> None:
        self.detach, self.outlast_descendants = recorder.detach, recorder.outlast_descendants

    def survivors(self) -> list[int]:
        return []


def _sort_events(words: list[str]) -> tuple[list[str | None], list[str], str | None]:
    """The events to sample, the names given to bpf-output events, and the object."""
    sampled: list[str | None] = []
    outputs, sources = [], []
    for word in words:
        if output := _OUTPUT_EVENT.fullmatch(word):
            outputs.append(output[1] or "bpf-output")
        elif "/" in word or word.endswith((".o", ".c")):
            sources.append(word)
        else:
            sampled += word.split(",")
    if len(sources) > 1:
        raise CommandLineError("-e takes one object", remedy="bpftool gen object joins several")
    return sampled, outputs, sources[0] if sources else None


def _options(args: argparse.Namespace, sampled: list[str | None]) -> RecordOptions:
    from bpfload.stacks.kallsyms_index import read_listing

    wanted = re.fullmatch(r"(fp)|dwarf(?:,(\d{1,9}))?|", args.call_graph or "")
    stack_size = int(wanted[2] or DEFAULT_STACK_SIZE) if wanted else 0
    if not wanted or not 0 < stack_size <= LARGEST_STACK_SIZE:
        remedy = f"fp, dwarf, or dwarf,BYTES with {LARGEST_STACK_SIZE} at most"
        raise CommandLineError(f"cannot use --call-graph {args.call_graph}", remedy=remedy)
    if not 0 <= args.off_cpu_thresh < 1e12:
        raise CommandLineError("--off-cpu-thresh takes milliseconds, from 0 up")
    if args.output == "-":
        raise CommandLineError("a recording cannot go to a pipe", remedy="-o FILE")
    return RecordOptions(
        output=args.output,
        sampled=tuple(sampled),
        frequency=args.freq or DEFAULT_FREQUENCY,
        period=args.count or 0,
        call_graph="fp" if wanted[1] else "dwarf" if args.call_graph else None,
        stack_size=stack_size + -stack_size % 8,
        off_cpu=args.off_cpu,
        threshold_ns=int(args.off_cpu_thresh * 1e6),
        most_stacks=args.off_cpu_stacks,
        most_tasks=args.off_cpu_tasks,
        ring_size=mmap.PAGESIZE << (args.mmap_pages - 1).bit_length() if args.mmap_pages else 0,
        kallsyms=read_listing(args.kallsyms),
        cache=args.cache,
        command_line=tuple(sys.argv),
    )


def _load(
    recorder: Recorder,
    source: str | None,
    outputs: list[str],
    args: argparse.Namespace,
    owned: ExitStack,
) -> Session:
    from bpfload import api
    from bpfload.kernel.host.target import live_target
    from bpfload.planner import planner
    from bpfload.planner.plan import Options
    from bpfload.record import planning
    from bpfload.record.programs import Programs

    scope, target = (
        common.scope_of(args),
        live_target(btf=args.btf, vmlinux=args.vmlinux, pid=args.pid),
    )
    cgroup = args.cgroup if scope == "cgroup" else None
    if source:
        show_progress()
        # A sleepable program could not send its hits through bpf-output.
        choices = {"terms": api.terms_of(source), "may_sleep": False, **objects.plan_options(args)}
        choices["fexit"] = False  # until the programs have their epilogues
        choices["stacks"] = recorder.options.call_graph
        plan = planner.plan(api.read(source), target, Options(scope, **choices))
    else:
        plan = planning.without_object(target, scope)
    planned = planning.for_recording(plan, recorder.options, outputs)
    if not (planned.layouts or planned.outputs or recorder.options.sampled or args.off_cpu):
        cause = "none of its programs is attached to a probe or a tracepoint, and none has output"
        raise CommandLineError(f"{source} has nothing to record", cause, "add -F to sample as well")
    session = owned.enter_context(api.load(planned.plan, cgroup=cgroup))
    recorder.sources.map_rings(with_programs=True)
    recorder.programs = Programs(recorder, session, planned)
    return session


def _start(
    recorder: Recorder, fd: int, session: Session | None, args: argparse.Namespace, owned: ExitStack
) -> Process | None:
    from bpfload.kernel.events.sampling import Subject
    from bpfload.kernel.runtime.process import Command, Process
    from bpfload.stacks import procfs

    process: Process | None = None
    if args.command and session:
        process = session.hold(args.command, inherit=args.inherit, user=common.command_user(args))
    elif args.command:
        process = owned.enter_context(Command(args.command, user=common.command_user(args)))
    elif args.pid and session:
        process = session.follow(args.pid, inherit=args.inherit)
    elif args.pid:
        process = owned.enter_context(Process(args.pid))
    elif session:
        session.attach()

    if args.cgroup:
        from bpfload.kernel.attach.network import open_cgroup

        cgroup = owned.enter_context(open_cgroup(args.cgroup)).fileno()
        folder = os.readlink(f"/proc/self/fd/{cgroup}")
        recorder.start(fd, Subject(cgroup_fd=cgroup), lambda: procfs.cgroup_members(folder))
    elif process and not args.system_wide:
        subject = Subject(process.pid, args.inherit, held=bool(args.command))
        recorder.start(fd, subject, subject.running_processes)
    else:
        recorder.start(fd, Subject(), procfs.processes)
    if isinstance(process, Command):
        process.release()
    return process
