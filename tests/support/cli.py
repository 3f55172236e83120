"""Run the `bpfload` command as a user does, in a process of its own."""

import json
import subprocess
import sys
from typing import NamedTuple

from support import preloaded

BPFLOAD = [sys.executable, "-m", "bpfload"]


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str

    def rows(self, kind=None, *, stream="stdout"):
        """The JSON Lines of one kind, or all. What a traced command printed is passed over."""
        lines = getattr(self, stream).split("\n")
        rows = [json.loads(line) for line in lines if line.startswith("{")]
        return [row for row in rows if kind in (None, row["kind"])]


def run_bpfload(*arguments, status=0, program=BPFLOAD, **options):
    """Insist on exit `status` (None: any) and on no traceback. `options` go to subprocess.run."""
    words = [str(argument) for argument in arguments]
    if program is BPFLOAD and options.keys() <= {"cwd"} and preloaded.is_usable():
        code, *streams = preloaded.run(words, **options)
        done = Result(code, *(data.decode("utf-8", "surrogateescape") for data in streams))
    else:
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        options |= {"capture_output": True, "encoding": "utf-8", "errors": "surrogateescape"}
        done = subprocess.run([*program, *words], **options)
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stderr}"
    return Result(done.returncode, done.stdout, done.stderr)
