"""A `PyObject *`, judged by what CPython itself says of the object."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

import support
from guests.pythons import python
from tests.sites.helpers import observe

HERE = Path(__file__).parent
pytestmark = pytest.mark.root


def library():
    return support.compile_native("objects.c", "-shared", "-fPIC", base=HERE)


def test_values_are_cpythons_own():
    """One set of probes serves all the versions."""
    runs = [f"{python(f'3.{n}')} -S {HERE / 'objects.py'} {library()}" for n in range(10, 15)]
    command = ["sh", "-ec", "; ".join(runs)]
    wanted = defaultdict(list)
    for line in subprocess.check_output(command, text=True).splitlines():
        definition, *values = json.loads(line)
        wanted[definition].append(values)
    assert len(wanted["show o"]) > 200
    # As text, since True == 1 == 1.0.
    assert {d: json.dumps(hits) for d, hits in observe(library(), wanted, command).items()} == {
        d: json.dumps(hits) for d, hits in wanted.items()
    }
