"""Markers and fixtures for every test; docs/testing.md describes them."""

import functools
import os

import pytest

import support
from guests.kernels import DEFAULT_KERNELS, KERNELS
from guests.store import STORE
from support import GUEST
from support.libbpf_tools import libbpf_tools_objects


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    chosen, others = [], []
    for item in items:
        too_slow = item.get_closest_marker("slow") and not config.getoption("slow")
        (chosen if GUEST in _places(item) and not too_slow else others).append(item)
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
