import pytest


@pytest.fixture
def caller(compile_native):
    return compile_native("caller.c", "-pthread", "-O1", "-fno-omit-frame-pointer")
