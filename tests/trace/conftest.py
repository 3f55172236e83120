from pathlib import Path

import pytest

import support


@pytest.fixture(scope="session")
def program():
    return support.compile_native("calls.c", "-pthread", base=Path(__file__).parent)
