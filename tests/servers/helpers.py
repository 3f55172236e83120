"""Probing a server that is already running, as its operator would."""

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
def probing(*arguments):
    """Run `bpfload probe` around a block. It must warn of nothing. The list then has its rows."""
    command, rows = [*BPFLOAD, "probe", "--json", *map(str, arguments)], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as probe:
        try:
            assert wait_for_line(probe.stderr, "bpfload: attached") == []
            yield rows
        finally:
            probe.send_signal(signal.SIGINT)
            output, errors = probe.communicate()
    assert (probe.returncode, errors) == (0, "")
    rows += map(json.loads, output.splitlines())
