"""A glob's sites share what is the same at each, and still each gives its own values."""

import os
import shutil
import signal
import subprocess
import warnings
from contextlib import closing
from pathlib import Path

import pytest

import bpfload
from bpfload import proc
from bpfload.file_version import version_of
from bpfload.kernel.attach.uprobes import choice, inherited
from bpfload.kernel.attach.uprobes.definitions import Definitions
from bpfload.kernel.host import files
from bpfload.objects.hooks import Uprobe
from tests.kernel.test_bystanders import groups_of

pytestmark = pytest.mark.root

# One name in several registers and with several types. Neighbours differ in only one respect.
SIGNATURES = [
    ("long n", "{}", -5),
    ("long n", "{}", 6),
    ("int first, long n", "1, {}", -7),
    ("unsigned long n", "{}", 2**64 - 5),
    ("int n", "{}", -8),
    ("unsigned n", "{}", 2**32 - 8),
    ("int a, int b, int c, int d, int e, int f, long n", "1, 2, 3, 4, 5, 6, {}", 9),
    ("number n", "{}", -1),  # each unit has its own idea of a number
]
KINDS = ["signed char", "unsigned char", "signed char"]


def unit(number):
    text, calls = f"typedef {KINDS[number]} number;\nstatic volatile long sink;\n", ""
    for index, (parameters, arguments, value) in enumerate(SIGNATURES):
        name = f"site_{number}_{index}"
        text += f"__attribute__((noinline)) long {name}({parameters}) {{ return sink = n; }}\n"
        calls += f"{name}({arguments.format(f'{value}UL')});\n"
    return f"{text}void unit_{number}(void) {{\n{calls}}}\n"


MAIN = """
#include <sys/wait.h>
#include <unistd.h>
void unit_0(void), unit_1(void), unit_2(void);
int main(int argc, char **argv)
{
	if (argc > 1)
		return write(1, ".", 1) + read(0, argv[1], 1) != 1;
	unit_0();
	if (fork())
		wait(0), unit_2();
	else
		unit_1();
}
"""
EXPECTED = [
    (f"site_{number}_{index}", 255 if value == -1 and "unsigned" in kind else value)
    for number, kind in enumerate(KINDS)
    for index, (_, _, value) in enumerate(SIGNATURES)
]


@pytest.fixture
def build(compile_native, tmp_path):
    def built(*flags):
        program = compile_native([*map(unit, range(len(KINDS))), MAIN], *flags)
        return shutil.copy(program, tmp_path / "sites")

    return built


def values_of(program, definition="site_* n"):
    """Give the hits, and whether tracefs had definitions for them."""
    with bpfload.probe(definition, binary=program) as query:
        query.spawn([program])
        is_defined = bool(groups_of(program))
        return [(hit.function, hit.args["n"]) for hit in query], is_defined


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("definition", ["site_* n", "site_*%return n"])
def test_each_site_has_its_own_value(build, level, definition):
    assert values_of(build(level), definition)[0] == EXPECTED


def test_each_unit_has_its_own_globals_and_types(build):
    program = build("-O2")
    with bpfload.probe("site_*_1 sink cast=(number)(-1)", binary=program) as query:
        query.spawn([program])
        assert [list(hit.args.values()) for hit in query] == [[-5, -1], [-5, 255], [-5, -1]]


def test_functions_that_lack_a_variable_share_one_warning(build):
    program = build("-O2")
    with pytest.warns(bpfload.BpfWarning) as warned:
        query = bpfload.probe("site_* first", binary=program)
    with query:
        query.spawn([program])
        assert [hit.args["first"] for hit in query] == [None, None, 1, *[None] * 5] * 3
    [warning] = warned
    assert str(warning.message).endswith("more): no variable 'first' in that function")


@pytest.fixture
def many(build, monkeypatch):
    monkeypatch.setattr(choice, "MANY_UPROBES", len(EXPECTED) - 1)
    return build("-O2")


def test_very_many_sites_take_multi_links_and_still_follow_children(many):
    with pytest.warns(bpfload.BpfWarning, match="set for every process"):
        assert values_of(many) == (EXPECTED, False)


def test_very_many_sites_spare_a_process_that_runs_the_file(many):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([many, "wait"], **pipes) as bystander, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert bystander.stdout.read(1) == b"."
        with bpfload.probe("site_* n", binary=many) as query:
            query.spawn([many])
            assert [(hit.function, hit.args["n"]) for hit in query] == EXPECTED


@pytest.mark.filterwarnings("ignore::bpfload.BpfWarning")
def test_a_writer_wakes_a_stopped_session_that_has_no_keeper(many):
    if not (child := os.fork()):
        try:
            with bpfload.probe("site_* n", binary=many) as query:
                query.follow(os.getppid())
                os.kill(os.getpid(), signal.SIGSTOP)
                while True:
                    signal.pause()
        finally:
            os._exit(1)
    try:
        assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]) and not groups_of(many)
        assert "uprobe_multi" in links_of(child)
        with open(many, "r+b"):
            assert "uprobe_multi" not in links_of(child)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def links_of(pid):
    return "".join(proc.read(str(each)).decode() for each in Path(f"/proc/{pid}/fdinfo").iterdir())


def test_very_many_sites_wait_for_a_probe_in_what_the_file_held(many, monkeypatch):
    monkeypatch.setattr(inherited, "_PATIENCE_SECONDS", 0)
    earlier = version_of(str(many))._replace(modified_ns=0)
    with closing(Definitions()) as others, files.open_file(str(many)) as file:
        try:
            with (
                others.defined(file, earlier, [Uprobe(str(many), 0)]),
                pytest.raises(bpfload.KernelError, match="still probes what it held"),
            ):
                values_of(many)
        finally:
            others.remove_own()
