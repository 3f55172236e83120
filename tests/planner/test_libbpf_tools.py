"""Real objects come out as they do from libbpf: the same tag, maps and variable offsets."""

import pytest

from bpfload import api
from bpfload.kernel.host.target import live_target
from bpfload.kernel.runtime.loader import Loader
from bpfload.planner.plan import Options
from bpfload.planner.planner import plan
from support import GUEST
from tests.planner.libbpf import describe, load_programs

pytestmark = pytest.mark.root


def compare_with_libbpf(path, target):
    """How many programs libbpf loaded."""
    theirs = load_programs(path)
    planned = plan(api.read(path), target, Options(scope="all", verify_only=True))
    assert not planned.failures.keys() & theirs.keys(), planned.failures
    if not theirs:
        return 0
    with Loader(planned) as loader:
        fds = {name: found.fileno() for name, found in loader.maps.items()}
        ours = {
            program.name: describe(loader.load(program).fileno(), fds)
            for program in planned.programs
            if program.name in theirs
        }
    assert ours == theirs, path
    return len(theirs)


def test_every_program_that_libbpf_loads(libbpf_tools, cli):
    target = live_target()
    loaded = sum(compare_with_libbpf(path, target) for path in libbpf_tools.values())
    assert len(libbpf_tools) >= 50
    assert loaded >= 150
    rows = cli("check", "--json", *libbpf_tools.values(), status=None).rows("program")
    assert sum(row["loaded"] for row in rows) >= loaded


def test_check_reports_libbpfs_tags(libbpf_tools, cli):
    path = libbpf_tools["opensnoop"]
    rows = cli("check", "--json", path).rows("program")
    assert {row["name"]: row["tag"] for row in rows} == {
        name: loaded.tag for name, loaded in load_programs(path).items()
    }
    assert {(row["object"], row["loaded"], row["error"]) for row in rows} == {
        (str(path), True, None)
    }


@pytest.mark.guest
@pytest.mark.parametrize("tool", ["cachestat", "runqlat", "tcpconnlat", "vfsstat"])
def test_fentry_and_kprobe_objects(libbpf_tools, tool):
    assert compare_with_libbpf(libbpf_tools[tool], live_target()) > 0


@pytest.mark.guest
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_program_in_a_guest(libbpf_tools):
    target = live_target()
    loaded = sum(compare_with_libbpf(path, target) for path in libbpf_tools.values())
    print(f"{loaded} programs agree on {GUEST}")
    assert loaded > 164
