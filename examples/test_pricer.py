"""Tests of variables inside a running program, which it never prints: sudo pytest test_pricer.py"""

import subprocess
from pathlib import Path

import pytest

import bpfload

SOURCE = Path(__file__).parent / "demo/pricer.c"
# A lost hit or a missing value must fail a test, and not pass as "it did not happen".
pytestmark = pytest.mark.filterwarnings("error::bpfload.BpfWarning")


@pytest.fixture
def pricer(tmp_path):
    subprocess.run(["cc", "-g", SOURCE, "-o", tmp_path / "pricer"], check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([tmp_path / "pricer"], text=True, **pipes) as process:
        yield process


def ask(pricer, quantity):
    print(quantity, file=pricer.stdin, flush=True)
    return int(pricer.stdout.readline())


def test_the_discount_starts_at_a_hundred(pricer):
    with bpfload.probe("pricer.c:9 quantity discount") as query:
        query.follow(pricer.pid)  # it returns once attached, so no request is missed
        ask(pricer, 99)
        ask(pricer, 100)
        hits = query.read()  # each hit came before its answer, so there is nothing to wait for
    assert [hit.args for hit in hits] == [
        {"quantity": 99, "discount": 0},
        {"quantity": 100, "discount": 2500},
    ]


def test_each_order_is_priced_once(pricer):
    with bpfload.probe("price", by="quantity") as query:
        query.follow(pricer.pid)
        for quantity in (1, 5, 5):
            ask(pricer, quantity)
    assert {count.key["quantity"]: count.count for count in query.counts()} == {5: 2, 1: 1}
