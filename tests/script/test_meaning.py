"""Corners in which a handler must give what CPython gives, end its run, or be refused."""

from textwrap import dedent, indent

import pytest

from bpfload.errors import UsageError
from tests.script import outcomes, random_handlers

FIRST_LINE = 12  # of a body
SCRIPT = """\
from bpfload.script import Counter, Hash, Histogram, Stats, cast, emit, on
table, counts, empty, shared, bits, is_on = Hash({{1: 5}}), Counter(), Hash(), 1, 0, False
def change():
    global shared
    print("changing")
    shared += 10
    table[1] = table.get(1, 0) + 10
    return 100
@on("target", binary={binary!r}, max_loops=8, string_size={string_size})
def handler(r, a, b, c, d, s):
    global shared, bits, is_on
"""
ARGUMENTS = {"a": (1 << 63) - 2, "b": (1 << 64) - 1, "c": -1, "d": 2, "s": "/usr/lib/libc.so.6"}
AS_IN_CPYTHON = {
    "a negative index counts from the end": "print(r.codes[c], r.codes[c - 3]); r.codes[c - 4] + 0",
    "a test over two lines": """
        print(1 if c < 0 and d
              or c > 100 and d else 0)
        print(1 if c > 0 and d
              or c > 100 and d else 0)""",
    "the truth of values of several types": "print(not (s and c), bool((c, d) and s or d))",
    "a constant list or set is no tuple": "print([1, 2], [1, 2] == (1, 2), len({1, 1}))",
    "a list that is only gone through": "for x in [c, d]: print(x, x in {c, 7}, max([x, 0]))",
    "a NULL pointer equals None": "print(r.next == None, r.next != None, r == None)",
    "bools of C stay bools": "print(r.flag & r.flag, r.flag | (c > 0))",
    "a bool stays one among other numbers": """
        for x in (c < 0, d, r.flag, b, c):
            y = x and c > 0
            print(x, y, x & r.flag, x | y, int(x), +x, max(x, 0), min(1, x), (x, y), f"{x:>5}")
            emit(x=x)
            empty[+x] = x, y""",
    "a map keeps bools beside numbers": "table[2] = c < 0; print(table[1], table[2])",
    "a default may be a bool": "print(table.get(1, False), table.get(d, False))",
    "a bool of C joins one of Python": "is_on = r.flag; print(is_on, r.flag if c else False)",
    "an unsigned global": "bits |= 1 << 63; bits += d; shared = b; print(bits, shared == b)",
    "a global bool": "is_on = c < 0; print(is_on)",
    "a global under :=": "print((shared := d) + shared)",
    "+= reads before its right side": "shared += change(); table[1] += change()",
    "+= of a missing key has no effect": "table[2] += change()",
    "+= whose right side always fails": "x = None\nif c: x = None\ncounts[1] += x\nprint(1)",
    "a default tells a map's type": "print(empty.get(d, 'none'))",
    "a range across 2**63": "for x in range(a, b - a + 1): print(x)",
    "a range of 2**64 numbers": "for n, x in enumerate(range(c, b)):\n print(x)\n if n == 2: break",
    "an index that folds to a constant": "print(s[d << 64 & 0xFF], s[-1])",
    "text at every place of a word": "print("
    + ", ".join(f"{'/usr/lib/libc.so.6!'[n : n + 9]!r} in s" for n in range(12))
    + ", s.endswith('.so'), s.endswith('/usr/lib/libc.so.6'), r.tag.endswith('12345678'))",
    "hundreds of elifs": "if c > 0: pass\n"
    + "".join(f"elif d == {n}: table[1] = {n}\n" for n in reversed(range(200))),
}
ENDS_THE_RUN = {
    "a signed global": "shared = c; shared = b",
    "a Counter": "counts[1] = b",
    "an addition to a Counter": "counts[1] += b",
    "a Hash that is added to": "table[1] -= 1; table[1] = b",
}
REFUSED = {
    "shared = c < 0": "both a bool and another number",
    "is_on += 1": "both a bool and another number",
    "counts[1] = c < 0": "both a bool and another number",
    "table[c < 0] = 1": "both a bool and another number",
    "print([c, d])": "cannot keep a list",
    "x = len({c, d})": "cannot keep a set",
    "for x in {c, d}: pass": "cannot keep a set",
    "x = 'a\\0' in s": "NUL",
    "x = s.endswith('\\0')": "NUL",
    "for x in range(a, b, 1 << 62): pass": "step",
    "x = " + " + ".join("c" * 600): "nested too deeply",
}


@pytest.fixture
def written(tmp_path, compile_native):
    def write(body, string_size=32):
        head = SCRIPT.format(binary=str(compile_native("records.c")), string_size=string_size)
        (path := tmp_path / "x.py").write_text(head + indent(dedent(body), "    ") + "\n")
        record = random_handlers.calls(0, 1)[0]["r"]
        record |= {"next": None, "codes": [5, 6, 7, 8], "tag": "12345678", "flag": True}
        return path, [{"r": record, **ARGUMENTS}]

    return write


@pytest.mark.parametrize("name", AS_IN_CPYTHON)
def test_as_in_cpython(name, written):
    case = written(AS_IN_CPYTHON[name])
    assert not outcomes.differences(outcomes.in_interpreter(*case), outcomes.in_cpython(*case))


def test_the_longest_texts_are_compared(written):
    assert outcomes.in_interpreter(*written("print(s == s)", 4096)).printed == ["True"]


@pytest.mark.parametrize("name", ENDS_THE_RUN)
def test_a_signed_place_takes_no_number_that_it_would_change(name, written):
    found = outcomes.in_interpreter(*written(ENDS_THE_RUN[name] + "; print(1)"))
    assert (found.printed, found.ended) == ([], {FIRST_LINE: 1})


@pytest.mark.parametrize("body", REFUSED, ids=lambda body: body[:40])
def test_what_would_differ_is_refused(body, written):
    with pytest.raises(UsageError, match=rf"x.py:{FIRST_LINE}:\d+: .*{REFUSED[body]}"):
        outcomes.in_interpreter(*written(body))
