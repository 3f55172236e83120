"""Markers and fixtures for every test; docs/internals/testing.md describes them."""

import functools
import os
import signal
import zlib
from pathlib import Path

import pytest

import support
from guests.debian import Archive
from guests.kernels import DEFAULT_KERNELS, KERNELS
from guests.store import STORE
from support import GUEST, compilers
from support.libbpf_tools import libbpf_tools_objects
from support.machine import keep_mounts_private

# Before a guest boots, the runner surveys on the host which files hold tests for it.
_PLACE = os.environ.get("BPFLOAD_SURVEY") or GUEST
_GUEST_FILES = os.environ.get("BPFLOAD_GUEST_FILES", "").splitlines()
_NOT_QUICK = (
    "tests/packaging/",
    "tests/examples/test_pages.py::test_on_the_host",
    "tests/differential/",
    "tests/formats/test_cpython.py",
    "tests/fuzz/test_mutants.py",
    "tests/lang/test_against_gcc.py",
    "tests/query/test_step.py::test_the_command",
    "tests/record/test_limits.py",
    "tests/record/test_reader.py::test_memory_follows",
    "tests/script/test_against_cpython.py",
    "tests/script/test_commands.py",
    "tests/sites/test_debug_files.py::test_damage",
    "tests/record/test_outputs.py::test_the_flame_graph_zooms",
    "tests/tools/test_portability.py",
)

# Else every `bpfload` that a test starts would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.pop("PYTEST_ADDOPTS", None)  # they are not meant for the pytest of an example
for _name in ("MAKEFLAGS", "MFLAGS"):  # they name a job server that a test's rustc cannot reach
    os.environ.pop(_name, None)
keep_mounts_private()
# A background job inherits an ignored SIGINT, and would pass that on to what the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--quick", action="store_true", help="run only the quick tests, without root")
    parser.addoption("--part", metavar="N/M", help="run only the Nth of M shares of the files")


def pytest_ignore_collect(collection_path, config):
    path = str(collection_path)
    if _GUEST_FILES and not any(file.startswith(path) for file in _GUEST_FILES):
        return True
    if collection_path.match("test_*.py") and not _is_in_part(collection_path, config):
        return True
    return None


def _is_in_part(path, config):
    part, parts = map(int, (config.getoption("part") or "1/1").split("/"))
    return zlib.crc32(bytes(path.relative_to(support.CHECKOUT))) % parts == part - 1


def pytest_collection_finish(session):
    if listing := os.environ.get("BPFLOAD_SURVEY_OUTPUT"):
        Path(listing).write_text("\n".join({str(item.path) for item in session.items}))


@pytest.hookimpl(tryfirst=True)  # before -m looks at the markers
def pytest_collection_modifyitems(config, items):
    chosen, others = [], []
    for item in items:
        if any(_PLACE in marker.args for marker in item.iter_markers("slow_on")):
            item.add_marker("slow")
        too_slow = item.get_closest_marker("slow") and not config.getoption("slow")
        if config.getoption("quick"):
            too_slow = (
                too_slow or item.get_closest_marker("root") or item.nodeid.startswith(_NOT_QUICK)
            )
        is_here = _PLACE in _places(item) and _is_in_part(item.path, config)
        (chosen if is_here and not too_slow else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def _places(item):
    """The guest kernels that `item` runs on, with None for the host."""
    for name, host in (("guest", ()), ("also_guest", (None,))):
        if marker := item.get_closest_marker(name):
            if unknown := set(marker.args) - set(KERNELS):
                raise pytest.UsageError(f"{item.nodeid}: no guest kernel is named {unknown}")
            return (*host, *(marker.args or DEFAULT_KERNELS))
    return (None,)


def pytest_runtest_setup(item):
    if item.get_closest_marker("root"):
        support.require(root=True)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep bpfload's own cache apart from the user's, and from that of earlier code."""
    os.environ["BPFLOAD_FIXTURES"] = str(STORE)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _nothing_costly_if_quick(request):
    """Skip a test as it is about to download a kernel, or to compile Go and its library."""

    def skip(*_, **__):
        pytest.skip("left out of --quick: it needs a download, or Go")

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            patch.setattr(Archive, "_apt", skip)
            patch.setitem(compilers._COMMANDS, "go", skip)
        yield


@pytest.fixture(scope="module")
def compile_bpf(request):
    return functools.partial(support.compile_bpf, base=request.path.parent)


@pytest.fixture(scope="module")
def compile_native(request):
    return functools.partial(support.compile_native, base=request.path.parent)


@pytest.fixture(scope="session")
def cli():
    return support.run_bpfload


@pytest.fixture(scope="session")
def libbpf_tools():
    return libbpf_tools_objects()


@pytest.fixture(scope="session")
def guest_kernel():
    return support.kernel()


@pytest.fixture(scope="session", params=["x86_64", "aarch64"])
def mini_kernel(request):
    import support.mini_kernel

    return support.mini_kernel.mini_kernel(request.param)
