"""Which CPython a file is, judged by the interpreters themselves."""

import json
import subprocess

import pytest

from bpfload.formats.cpython.interpreter import interpreter_in
from bpfload.formats.cpython.lines import InstructionLines
from bpfload.formats.cpython.versions import DECLARED_AT
from bpfload.formats.elf.file import ElfFile
from guests.pythons import python

FACTS = """
import platform, sys, types
files = [line.split()[-1] for line in open("/proc/self/maps") if "/libpython3." in line]
print(platform.python_version(), types.CodeType.__basicsize__, (files or [sys.executable])[0])
"""


def facts(program):
    version, code_size, path = subprocess.check_output([program, "-c", FACTS], text=True).split()
    return version, int(code_size), ElfFile.open(path)


@pytest.mark.parametrize("minor", range(10, 15))
def test_a_known_version_has_its_layout(minor):
    version, code_size, file = facts(python(f"3.{minor}"))
    found = interpreter_in(file)
    assert found.version == ("3.10" if minor == 10 else version)
    assert (found.layout.minor, found.layout.code_size) == (minor, code_size)


@pytest.mark.parametrize(
    ("version", "why"),
    [
        ("3.9", "bpfload knows 3.10 to 3.14"),
        pytest.param("3.15", "bpfload knows 3.10 to 3.14", marks=pytest.mark.slow),
        pytest.param("3.14t", "it is free-threaded", marks=pytest.mark.slow),
    ],
)
def test_another_has_none(version, why):
    found = interpreter_in(facts(python(version))[2])
    assert (found.layout, found.why_unknown) == (None, why)


def test_an_interpreter_that_declares_other_offsets_has_none():
    file = facts(python("3.13"))[2]
    runtime = next(s for s in file.symbols("SHT_DYNSYM") if s.name == "_PyRuntime")
    data = bytearray(file.data)
    data[file.file_offset(runtime.value) + DECLARED_AT[13]["frame_owner"]] += 8
    assert "not laid out as" in interpreter_in(ElfFile(bytes(data))).why_unknown


def test_a_program_that_only_uses_python_is_none(compile_native):
    source = "void _PyEval_EvalFrameDefault(void); void f(void) { _PyEval_EvalFrameDefault(); }"
    assert interpreter_in(ElfFile.open(compile_native(source, "-shared", "-fPIC"))) is None


LINES = """
import json, dis
def each(code):
    lines = [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]
    yield code.co_linetable.hex(), code.co_firstlineno, lines
    for inner in code.co_consts:
        yield from each(inner) if hasattr(inner, "co_lines") else ()
source = open(dis.__file__).read() + "def far(a):\\n while a:" + "\\n" * 5000 + "  a -= 1"
print(json.dumps(list(each(compile(source, "", "exec")))))
"""


@pytest.mark.parametrize("minor", range(10, 15))
def test_each_instruction_has_the_line_that_python_gives_it(minor):
    codes = json.loads(subprocess.check_output([python(f"3.{minor}"), "-S", "-c", LINES]))
    assert len(codes) > 20
    for table, first_line, lines in codes:
        ours = InstructionLines(bytes.fromhex(table), first_line, minor)
        assert [ours.at(n) for n in range(-1, len(lines) + 1)] == [first_line, *lines, None]
