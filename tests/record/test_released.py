"""Recordings that bpfload 0.1.0 wrote must open, whole, in every later release.

Nothing in released/ is ever made again. NAME.data is `record -N FLAGS -- /opt/app` on Linux 6.12,
and NAME.jsonl is what `report --json` of that same release printed for it.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import bpfload
from tests.record.helpers import as_perf_script, build_id, perf, perf_script

RELEASED = Path(__file__).with_name("released")
FLAGS = {
    "plain": "-F 100",
    "stacks": "-F 100 -g",
    "waits": "-F 50 -g --off-cpu --off-cpu-thresh 50",
    "hits": "-g -e hits.o",
}


@pytest.fixture(params=FLAGS)
def recording(request):
    """A copy, with its program in the build-id cache."""
    digits = build_id(RELEASED / "app")
    folder = Path("cache/.build-id", digits[:2], digits[2:])
    folder.mkdir(parents=True)
    shutil.copy(RELEASED / "app", folder / "elf")
    shutil.copy(RELEASED / f"{request.param}.data", "perf.data")
    return request.param


def known_part(found, released):
    """Later releases may add fields."""
    if isinstance(released, dict):
        return {key: known_part(found[key], value) for key, value in released.items()}
    if isinstance(released, list):
        return [known_part(*pair) for pair in zip(found, released, strict=True)]
    return found


def test_every_sample_is_read_as_it_was(cli, recording):
    released = list(map(json.loads, (RELEASED / f"{recording}.jsonl").read_text().splitlines()))
    result = cli("report", "--json", "--kallsyms", os.devnull)
    assert known_part(result.rows(), released) == released and not result.stderr
    ours = [sample[:-1] for sample in as_perf_script(result.rows("sample"))]
    assert ours == [sample[:-1] for sample in perf_script(quiet=False)]


def test_every_record_and_the_header_are_read(recording):
    with bpfload.PerfData("perf.data") as data:
        count = len(list(data.in_file_order()))
        assert data.machine["version"] == "bpfload 0.1.0"
        assert data.build_ids["/opt/app"].hex() == build_id(RELEASED / "app")
        assert {event.name for event in data.events} >= {
            stack.event for stack in bpfload.Profile(data, kallsyms=b"").totals()
        }
    words = perf("report", "--stats", quiet=False).split()
    assert count == int(words[words.index(b"TOTAL") + 2])
