import shutil

import pytest


@pytest.fixture
def app(compile_native, tmp_path):
    """lld lays it out so that the kernel would miscount its USDT semaphore."""
    return shutil.copy(compile_native("everything.c", "-fuse-ld=lld"), tmp_path / "app")


@pytest.fixture
def everything(compile_bpf, app):
    """An object that needs all that the planner can add, and the hooks of its programs."""
    return compile_bpf("everything.bpf.c"), {
        "on_entry": f"exec={app};entry=work job->size",
        "on_return": f"exec={app};leave=work%return $retval",
        "on_mark": f"{app}:shop:done",
    }
