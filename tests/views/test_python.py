"""A `PyObject *`, judged by what CPython itself says of the object."""

import json
import subprocess
import sys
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


def passing(tmp_path, values, interpreter=sys.executable):
    """The command that passes each of some values to `ask`."""
    lines = ["import ctypes", f"ask = ctypes.PyDLL({str(library())!r}).ask"]
    lines.append(f"for value in {values}: ask(ctypes.py_object(value))")
    (tmp_path / "caller.py").write_text("\n".join(lines))
    return ["--", interpreter, "-S", tmp_path / "caller.py"]


def test_keys_and_cuts(cli, tmp_path):
    values = "[1, 1, True, 1.0, '1', None, 'None', ('a', 2), ('a', 2), {}, 'é' * 300, [0] * 20]"
    counted = cli("probe", "-x", library(), "ask", "--by=o", *passing(tmp_path, values)).stdout
    rows = {tuple(line.split(None, 1)) for line in counted.splitlines()[1:]}
    cut = {row for row in rows if "..." in row[1]}
    assert rows - cut == {
        ("2", "1"), ("1", "true"), ("1", "1.0"), ("1", '"1"'), ("1", "None"), ("1", '"None"'),
        ("2", '["a", 2]'), ("1", 'type("dict")'),
    }  # fmt: skip
    assert sorted(text[:3] for _, text in cut) == ['"éé', "[0,"]


def test_a_longer_list_needs_more_room(cli, tmp_path):
    command = ["--json", "-x", library(), "ask o", *passing(tmp_path, "[[*range(20)]]")]
    (short,), (whole,) = (cli("probe", *flag, *command).rows() for flag in ([], ["--list-size=80"]))
    assert (short["args"]["o"], short["truncated"]) == ([*range(8)], ["o"])
    assert whole["args"]["o"] == [*range(20)] and not whole.get("truncated")


def test_a_list_in_a_list_is_marked_as_cut(cli, tmp_path):
    shown = cli("probe", "-x", library(), "ask o inner=o[1]", *passing(tmp_path, "[(1, [2, 3])]"))
    assert shown.stdout.endswith(" o=[1, [... 2 more]] inner=[2, 3]\n")


def test_an_unknown_version_gets_only_the_names_of_types(cli, tmp_path):
    command = passing(tmp_path, "[5, 'text']", python("3.9"))
    rows = cli("probe", "--json", "-x", library(), "ask o", *command).rows()
    assert [row["args"]["o"] for row in rows] == [{"type": "int"}, {"type": "str"}]


def test_a_stripped_interpreter(cli, tmp_path):
    home, stripped = python("3.14").parents[1], tmp_path / "python"
    subprocess.run([support.require("strip"), python("3.14"), "-o", stripped], check=True)
    definition = 'PyObject_Repr o=arg0:pyobject if (arg0:pyobject)[0] == "needle"'
    call = "from ctypes import *; pythonapi.PyObject_Repr(py_object(('needle', 2**70, b'x')))"
    command = ["env", f"PYTHONHOME={home}", stripped, "-Sc", call]
    rows = cli("probe", "--json", "-x", stripped, definition, "--", *command).rows("hit")
    assert [row["args"]["o"] for row in rows] == [["needle", 2**70, "78"]]


def test_in_a_handler(cli, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
from bpfload.script import on

@on("ask", binary={str(library())!r})
def ask(o):
    kept = o
    if o == "seven":
        print("text", len(o), int(kept) == int(o))
    elif o == 7:
        print("number", o + 1, kept * 2)
    elif o.list is not None:
        print("items", o[0], o[-1].int)
    else:
        print(o.ob_type.tp_name, o)
""")
    printed = cli("run", script, *passing(tmp_path, "['seven', 7, ['é', 9], None, (1,)]")).stdout
    assert printed.splitlines() == [
        "text 5 True", "number 8 14", "items é 9", "NoneType None", "tuple [1]",
    ]  # fmt: skip


@pytest.mark.slow
@pytest.mark.guest("6.1")
def test_an_older_verifier_accepts_the_copy(cli, tmp_path):
    command = passing(tmp_path, "[[1, 'a', 2.5]]")
    rows = cli("probe", "--json", "-x", library(), "ask o", *command).rows()
    assert [[*row["args"].values()] for row in rows] == [[[1, "a", 2.5]]]
