import pytest

pytest.register_assert_rewrite("tests.record.helpers")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test has its own folder and build-id cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


@pytest.fixture
def busy(compile_native):
    return compile_native("busy.c")


@pytest.fixture
def naps(compile_native):
    return compile_native("naps.c")


@pytest.fixture
def waits(compile_native):
    return compile_native("waits.c", "-pthread")
