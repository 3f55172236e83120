"""Handlers that are defined in a test or in a notebook's cell, and loaded from Python."""

import os
import shutil
import subprocess
import sys
import time

import pytest

import bpfload
from bpfload.script import Counter, Hash, Histogram, Stats, cast, emit, on
from support import require
from tests.script.workload import PATHS, SIZES, SOURCE, program

pytestmark = pytest.mark.root


def test_maps_are_mappings_before_during_and_after():
    prices, takings, sizes = Hash({"/upload": 5}), Counter(), Stats()

    @on("handle", binary=program())
    def enter(r):
        sizes[r.method].add(r.size)
        if r.path is not None:
            takings[r.id, r.path] += prices.get(r.path, 1)

    with bpfload.load(enter) as session:
        prices["/index.html"] = 3
        assert session.maps["prices"] is prices
        assert dict(prices) == {"/upload": 5, "/index.html": 3}
        session.spawn([program()])
        assert session.wait() == 0
        assert takings[2, "/upload"] == 5
        del prices["/upload"]
    assert dict(takings) == {(1, PATHS[0]): 3, (2, PATHS[1]): 5, (3, PATHS[2]): 1}
    assert prices == {"/index.html": 3}
    assert {str(method): part.sum for method, part in sizes.items()} == {"GET": 6200, "PUT": 9000}


def test_events_are_typed_and_a_constant_can_be_given():
    least = 0

    @on("handle", binary=program())
    def enter(r):
        if r.size >= least:
            emit(id=r.id, codes=r.codes, pair=(r.method, r.size > 8000))

    with bpfload.load([enter], constants={"least": 5000}) as session:
        reader = session.events()
        session.spawn([program()])
        seen = [(event.id, event.codes, event.pair) for event in reader]
    assert seen == [(2, (4, 5, 6), (1, True)), (4, (0, 0, 0), (0, False))]


def test_handlers_can_be_loaded_again_but_not_twice_at_once():
    sizes = Histogram(step=4096)

    @on("handle", binary=program())
    def enter(r):
        sizes.add(r.size)

    for _ in range(2):
        with bpfload.load(enter) as session:
            with pytest.raises(bpfload.UsageError, match="sizes is in use by another session"):
                bpfload.load(enter)
            session.spawn([program()])
            session.wait()
    assert dict(sizes) == {(0, 4095): 4, (4096, 8191): 2, (8192, 12287): 2}


def test_a_replaced_program_is_traced_anew_into_the_same_maps(compile_native, tmp_path):
    app, sizes = tmp_path / "app", Counter()
    shutil.copy(program(), app)
    shifted = SOURCE.read_text().replace("long id;", "long id; char more[40];")
    rebuilt = compile_native(
        shifted.replace(", GET,", ", {}, GET,").replace(", PUT,", ", {}, PUT,")
    )

    @on("handle", binary=app)
    def enter(r):
        sizes[r.size] += 1

    with pytest.warns(bpfload.BpfWarning), bpfload.load(enter) as session:
        session.spawn([app]).wait()
        shutil.copy(rebuilt, tmp_path / "new")
        os.replace(tmp_path / "new", app)
        deadline = time.monotonic() + 60
        while sizes.total() == 4 and time.monotonic() < deadline:
            session.spawn([app]).wait()
    assert set(sizes) == set(SIZES)
    assert sizes.total() > 4


def test_cells_of_a_notebook(tmp_path):
    require(module="IPython")
    cells = [
        "import bpfload\nfrom bpfload.script import *\nsizes = Histogram()",
        "def blocks(size):\n    return -(-size // 512)",
        f"@on('handle', binary={str(program())!r})\ndef enter(r):\n    sizes.add(blocks(r.size))",
        f"with bpfload.load(enter) as s:\n    s.spawn([{str(program())!r}])\n    s.wait()",
        "shown = get_ipython().display_formatter.format(sizes)[0]",
        "print(dict(sizes), '<svg' in shown['text/html'])",
    ]
    shell = f"""if True:
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", shell], capture_output=True, env=environment)
    assert done.stdout == b"{(0, 0): 1, (2, 3): 1, (8, 15): 1, (16, 31): 1} True\n", done.stderr


def test_keys_of_32_bits_keep_their_values_across_a_drain():
    signed, unsigned = Counter(), Counter()

    @on("handle", binary=program())
    def enter(r):
        signed[cast("int", -r.size)] += 1
        unsigned[cast("unsigned", -r.size)] += 1

    with bpfload.load(enter) as session:
        assert session.plan.maps["signed"].key_size == session.plan.maps["unsigned"].key_size == 8
        for _ in range(2):
            session.spawn([program()]).wait()
            assert signed.drain() == {-size: 1 for size in SIZES}
            assert unsigned.drain() == {-size % 2**32: 1 for size in SIZES}


def test_a_new_program_whose_keys_do_not_fit_leaves_the_maps_readable(compile_native, tmp_path):
    app, sizes = tmp_path / "app", Counter()
    shutil.copy(program(), app)
    rebuilt = compile_native(SOURCE.read_text().replace("unsigned size;", "long size;"))

    @on("handle", binary=app)
    def enter(r):
        sizes[r.size] += 1

    with pytest.warns(bpfload.BpfWarning) as told, bpfload.load(enter) as session:
        session.spawn([app]).wait()
        shutil.copy(rebuilt, tmp_path / "new")
        os.replace(tmp_path / "new", app)
        session.spawn([app]).wait()
    assert any("do not fit the script's maps" in str(warning.message) for warning in told)
    assert sizes == dict.fromkeys(SIZES, 1)
