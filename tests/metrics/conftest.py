import shutil
from contextlib import closing

import pytest

from tests.metrics.helpers import SERVED, Served
from tests.metrics.node import Node


@pytest.fixture
def app(compile_native, tmp_path):
    """A copy of the test's own, so that no other test's process gets its probes."""
    return shutil.copy(compile_native(SERVED), tmp_path / "app")


@pytest.fixture
def served(app):
    with Served(app) as process:
        yield process


@pytest.fixture
def node(tmp_path):
    with closing(Node(tmp_path)) as made:
        yield made


@pytest.fixture
def images(node, compile_native):
    """Two versions of served.c, whose requests are laid out differently."""
    return [node.image(compile_native(SERVED, "-static", f"-DVERSION={n}")) for n in (1, 2)]
