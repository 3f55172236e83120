"""The command line of kernel-fixtures/run."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import subprocess

from guests.boot import Guest
from guests.foreign import foreign_userland
from guests.kernels import DEFAULT_KERNELS, KERNELS
from guests.store import CHECKOUT, GuestError, say
from guests.testrun import NO_TESTS, run_tests
from guests.userland import host_python, host_userland

_GUEST_FAILED = 125
_EXAMPLES = """examples:
  kernel-fixtures/run --kernel 6.1 --debug -- bpfload probe 'do_sys_openat2 dfd' -- ls
  kernel-fixtures/run --kernel 6.12                  a shell
  kernel-fixtures/run --pytest tests/kernel -x      guest tests, on 6.1 and 6.12
"""


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    testing = options.pytest is not None
    if testing and options.command:
        parser.error("give a command or --pytest, not both")
    names = options.kernel or (DEFAULT_KERNELS if testing else DEFAULT_KERNELS[-1:])
    try:
        _compile_python()
        statuses = [_run(name, options) for name in names]
    except GuestError as error:
        say(str(error))
        return _GUEST_FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    if testing:
        statuses = [status for status in statuses if status != NO_TESTS] or [NO_TESTS]
    return next(filter(None, statuses), 0)


def _run(name: str, options: argparse.Namespace) -> int:
    kernel = KERNELS[name]
    if options.fetch:
        print(kernel.image, kernel.vmlinux, kernel.headers, sep="\n")
        return 0
    guest = Guest(
        kernel,
        host_userland() if kernel.machine == platform.machine() else foreign_userland(kernel),
        debug=options.debug,
        cpus=options.cpus,
        memory=options.memory,
        kvm=options.kvm,
        kernel_arguments=options.append,
        variables={name: value for name, _, value in (s.partition("=") for s in options.env)},
    )
    if options.pytest is None:
        return guest.run(options.command)
    say(f"testing on {kernel.release}")
    return run_tests(guest, options.pytest)


def _compile_python() -> None:
    """A guest would compile the same modules slowly, and anew at each boot."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([host_python(), "-m", "compileall", "-qq", CHECKOUT / "bpfload"], check=False)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernel-fixtures/run",
        description="Run a command as root on a Debian kernel in QEMU. The guest sees this "
        "machine's files; what it writes is lost when it ends.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--kernel", action="append", choices=KERNELS, help="may be repeated (default: 6.12)")
    add("--debug", action="store_true", help="put the kernel's DWARF in /usr/lib/debug")
    add("--cpus", type=int, default=Guest.cpus, metavar="N", help="default: %(default)s")
    add("--memory", default=Guest.memory, metavar="SIZE", help="default: %(default)s")
    add("--kvm", action="store_true", help="use KVM in place of emulation")
    add("--append", action="append", default=[], metavar="ARG", help="a kernel argument")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="set a variable")
    add("--fetch", action="store_true", help="only download, and print where the files are")
    add("--pytest", nargs=argparse.REMAINDER, help="run guest tests; the rest goes to pytest")
    add("command", nargs="*", help="after --; without one, a shell")
    return parser
