"""What the extension prints in a flood is, byte for byte, what Python prints."""

import random
import struct

import pytest

from bpfload._native import Form, write_rows
from bpfload.cli import hits as hit_printing
from bpfload.lang import forms
from bpfload.lang.forms import FormStep, StepKind
from bpfload.lang.values import Packed
from bpfload.units import duration_text
from tests.cli import floods

SEEDS = [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)]
COUNTS = [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)]
both_forms = pytest.mark.parametrize("as_json", [False, True])


@both_forms
@pytest.mark.parametrize("seeds", SEEDS)
def test_hits(seeds, as_json):
    for seed in seeds:
        floods.compare_hits(random.Random(seed), as_json)


@both_forms
@pytest.mark.parametrize("seeds", SEEDS)
def test_events(seeds, as_json):
    for seed in seeds:
        floods.compare_events(random.Random(seed), as_json)


@both_forms
def test_python_writes_only_the_first_hits_of_a_site(as_json, monkeypatch):
    rows, asked, chance = [], [], random.Random(3)
    row = hit_printing.HitPrinter._row
    monkeypatch.setattr(hit_printing.HitPrinter, "_row", lambda *a: rows.append(a) or row(*a))
    for name in ("render", "is_cut"):
        monkeypatch.setattr(forms, name, lambda *a: asked.append(a))
    for _ in range(5):
        plain = floods.NUMBERS + floods.STRINGS * 4
        floods.compare_hits(
            chance, as_json, choose=lambda chance, plain=plain: chance.choice(plain)
        )
    assert 5 * 8 <= len(rows) <= 15 * 8
    assert not asked


def written(kind, code, values, show=None):
    records = [Packed(struct.pack(code, value)) for value in values]
    steps = FormStep(kind, 0, struct.calcsize(code), show=show), forms.literal("\n")
    return write_rows(records, {0: Form(steps)}, -1, None).splitlines()


@pytest.mark.parametrize("count", COUNTS)
def test_floats(count):
    chance = random.Random(count)
    values = [floods.a_float(chance) for _ in range(count)]
    values += [chance.uniform(1, 2) * 2.0 ** chance.randint(-15, 52) for _ in range(count)]
    values += [chance.getrandbits(53) / 2 ** chance.randint(1, 8) for _ in range(count)]
    values += [2.0**n * (1 + d * 2**-53) for n in range(-20, 60) for d in (-1, 0, 2)]
    values = [value for value in values if value - value == 0]
    assert written(StepKind.FLOAT, "d", values) == list(map(repr, values))


@pytest.mark.parametrize("count", COUNTS)
def test_times(count):
    chance = random.Random(count)
    values = [*range(count), *(floods.a_number(chance) % 10**14 for _ in range(count))]
    values += [n * 10**power for n in range(995, 10100, 10) for power in range(10)]
    assert written(StepKind.DURATION, "q", values) == list(map(duration_text, values))
    assert written(StepKind.SECONDS, "q", values) == [f"{ns / 1e9:10.6f}" for ns in values]


def test_a_record_that_is_too_short_is_left_to_python():
    form = Form((forms.literal("a"), FormStep(StepKind.NUMBER, 2, 4)))
    records = [Packed(bytes(size)) for size in (6, 5, 0, 7)]
    assert write_rows(records, {0: form}, -1, lambda record: "?") == "a0??a0"
