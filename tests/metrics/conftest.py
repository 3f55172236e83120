import shutil

import pytest

from tests.metrics.helpers import SERVED, Served


@pytest.fixture
def app(compile_native, tmp_path):
    """A copy of the test's own, so that no other test's process gets its probes."""
    return shutil.copy(compile_native(SERVED), tmp_path / "app")


@pytest.fixture
def served(app):
    with Served(app) as process:
        yield process
