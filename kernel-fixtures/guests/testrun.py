"""Run the tests that are marked for a guest, doing on the host whatever can be done there."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from guests.boot import Guest
from guests.store import CHECKOUT, say
from guests.userland import host_python

NO_TESTS = 5  # pytest's exit status
_COMPILE_SERVER = (
    "import sys; sys.path[:0] = sys.argv[1:]; import support; support.compilers.serve()"
)


def run_tests(guest: Guest, arguments: Sequence[str]) -> int:
    name = guest.kernel.name
    with tempfile.TemporaryDirectory() as scratch:
        # Collecting here first finds the few files that the guest must import, and compiles them.
        listing = Path(scratch, "files")
        survey = subprocess.run(
            [host_python(), "-m", "pytest", "--collect-only", "-q", *arguments],
            env={**os.environ, "BPFLOAD_SURVEY": name, "BPFLOAD_SURVEY_OUTPUT": str(listing)},
            capture_output=True,
        )
        if survey.returncode == NO_TESTS:
            say(f"no test is selected for {name}")
        elif survey.returncode:
            sys.stderr.buffer.write(survey.stdout + survey.stderr)
        if survey.returncode:
            return survey.returncode
        variables = {
            "BPFLOAD_GUEST_FILES": listing.read_text(),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            **guest.variables,
        }
    pytest = [guest.userland.python, "-m", "pytest", "-ppytest_timeout", "-pno:cacheprovider"]
    folders = [str(CHECKOUT / "tests"), str(CHECKOUT / "kernel-fixtures")]
    return replace(guest, debug=True, variables=variables).run(
        [*pytest, *arguments], helper=[host_python(), "-c", _COMPILE_SERVER, *folders], stdin=False
    )
