"""TARGET: whom to trace, and for how long."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress

from bpfload.cli.output import note
from bpfload.errors import CommandLineError
from bpfload.kernel.tracee import Tracee
from bpfload.text import printable
from bpfload.units import seconds


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < 1 << 31:
            raise ValueError(text)
        return kind(text)

    number.__name__ = "positive number"  # for argparse's message
    return number


def _pid(text: str) -> int:
    try:
        return int(positive(int)(text))
    except ValueError:
        import shlex

        what = f"{text!r} is no process id"
        if text.split() and all(word.isdecimal() for word in re.split(r"[\s,]+", text.strip())):
            remedy = "one positive id, such as the parent's, whose children are traced with it"
        else:
            remedy = f'-p "$(pgrep -o {printable(shlex.quote(text))})"'
        raise argparse.ArgumentTypeError(f"{what}\n  try: {remedy}") from None


def _container(wanted: str) -> os.PathLike[str]:
    from bpfload.kernel.host.cgroups import ContainerCgroup

    return ContainerCgroup(wanted)


def add_target_arguments(
    parser: argparse.ArgumentParser, *, duration: bool = True, no_guard: bool = False
) -> None:
    """Gives args.command, pid, cgroup, system_wide, inherit, wait_all, user, no_guard, duration."""
    group = parser.add_argument_group("TARGET", "-- COMMAND...  runs a command and traces it; or")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("-p", "--pid", type=_pid, help="a running process")
    choice.add_argument("--cgroup", metavar="PATH", help="every task in a cgroup, or below it")
    text = "every task in a container, and then in its successor of that name"
    choice.add_argument(
        "--container", dest="cgroup", type=_container, metavar="NAME_OR_ID", help=text
    )
    choice.add_argument("-a", "--all", dest="system_wide", action="store_true", help="every task")
    group.add_argument(
        "--no-inherit", dest="inherit", action="store_false", help="leave out child processes"
    )
    text = "go on until the target's descendants have exited too, such as a daemon"
    group.add_argument("--wait-all", action="store_true", help=text)
    group.add_argument(
        "--user", metavar="NAME", help="run the command as this user; 'caller' is who called sudo"
    )
    if no_guard:
        text = "leave out the scope guard, for an object that filters for itself"
        group.add_argument("--no-guard", action="store_true", help=text)
    if duration:
        text = "stop after S seconds, and end the command if there is one"
        group.add_argument("--duration", type=positive(seconds), metavar="S", help=text)
    parser.set_defaults(command=[], no_guard=False)


def has_target(args: argparse.Namespace) -> bool:
    return bool(args.command or args.pid or args.cgroup or args.system_wide)


def require_target(args: argparse.Namespace) -> None:
    if not has_target(args):
        remedy = "-- COMMAND, -p PID, --cgroup PATH, --container NAME, or -a for the whole system"
        raise CommandLineError("nothing to trace", remedy=remedy)


def tracee_of(args: argparse.Namespace) -> Tracee:
    if args.pid and args.command:
        raise CommandLineError("-p and a command contradict each other", remedy="give one")
    if args.user and not args.command:
        raise CommandLineError("--user needs a command to run")
    system_wide = args.system_wide or args.no_guard
    if args.wait_all and (system_wide or args.cgroup or not args.inherit):
        cause = "-a, --cgroup, --no-guard and --no-inherit do not follow a process's descendants"
        raise CommandLineError(
            "--wait-all has nobody to wait for", cause, "-- COMMAND or -p PID alone"
        )
    _restore_environment()
    return Tracee(
        args.command,
        args.pid,
        cgroup=None if system_wide else args.cgroup,
        system_wide=system_wide,
        inherit=args.inherit,
        wait_all=args.wait_all,
        user=_command_user(args) if args.command else None,
    )


def _restore_environment() -> None:
    """Python may set LC_CTYPE as it starts, which would change what a traced command does."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        os.environb.pop(b"LC_CTYPE", None)
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]


def _command_user(args: argparse.Namespace) -> str | None:
    caller = os.environ.get("SUDO_USER", "root")
    if not args.user and caller != "root" and os.geteuid() == 0 and sys.stderr.isatty():
        note(f"the command runs as root; --user caller runs it as {caller}")
    if args.user != "caller":
        return args.user or None
    if "SUDO_USER" not in os.environ:
        raise CommandLineError("--user caller works only under sudo", remedy="--user NAME")
    return os.environ["SUDO_USER"]
