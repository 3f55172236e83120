"""Run `bpfload probe` beside something that is already running, as an operator would."""

import json
import signal
import subprocess
from contextlib import contextmanager

from support.cli import BPFLOAD


def wait_for_line(stream, text):
    """Read up to the first line that contains `text`, and give the lines before it."""
    before = []
    for line in stream:
        if text in line:
            return before
        before.append(line)
    raise AssertionError(f"{text!r} never came:\n{''.join(before)}")


@contextmanager
def probing(*arguments, warnings=(), subcommand="probe"):
    """Probe while a block runs, after which the list has the rows.

    It must warn of nothing, but for what contains one of `warnings`.
    """
    command, rows = [*BPFLOAD, subcommand, "--json", *map(str, arguments)], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as probe:
        try:
            said = wait_for_line(probe.stderr, "bpfload: attached")
            yield rows
        finally:
            probe.send_signal(signal.SIGINT)
            output, errors = probe.communicate()
    said += errors.splitlines()
    assert probe.returncode == 0, said
    assert all(any(text in line for text in warnings) for line in said), said
    rows += map(json.loads, output.splitlines())
