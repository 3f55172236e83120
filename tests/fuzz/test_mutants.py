"""Damaged input gives success or a BpfError, soon and in little memory."""

import random

import pytest

from bpfload.errors import FormatError
from tests.fuzz import bounds
from tests.fuzz.targets import TARGETS


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


@pytest.mark.filterwarnings("ignore::bpfload.errors.BpfWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_mutants(name, tmp_path):
    target, chance = TARGETS[name], random.Random(name)
    seeds = target.seeds()
    for seed in seeds:
        target.run(seed)
    outcomes = set()
    for _ in range(target.quick_runs):
        data = target.mutate(chance.choice(seeds), chance)
        try:
            outcomes.add(bounds.is_accepted(target.run, data))
        except (Exception, bounds.Hang) as error:
            (tmp_path / name).write_bytes(data)
            raise AssertionError(f"make fuzz ARGS='{name} --replay {tmp_path / name}'") from error
    assert outcomes == {True, False}, "the damage is too light or too heavy to show anything"


def test_the_bounds_catch_a_hang_and_runaway_memory():
    def spin(data):
        while True:
            pass

    def disguise(data):
        try:
            bytes(2 * bounds.BYTES)
        except MemoryError as error:
            raise FormatError("damaged") from error

    with pytest.raises(bounds.Hang):
        bounds.is_accepted(spin, b"", seconds=0.02)
    with pytest.raises(MemoryError):
        bounds.is_accepted(disguise, b"")
