import shutil
import subprocess

import pytest

import support
from tests.kernel.helpers import HEADER


@pytest.fixture(scope="session")
def workload(tmp_path_factory, request):
    """A copy of our own, so that its uprobes meet no other run of the tests."""
    built = support.compile_native(request.config.rootpath / "tests/kernel/workload.c", "-pthread")
    return shutil.copy(built, tmp_path_factory.mktemp("bin") / "workload")


@pytest.fixture
def waiting(workload):
    """Start the workload, and return once `count` of its tasks have reached a `wait` step."""
    started = []

    def start(steps, count=1):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(process := subprocess.Popen([workload, *steps.split()], **pipes))
        assert len(process.stdout.read(count)) == count
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="module")
def build(compile_bpf):
    return lambda source, *flags: compile_bpf(HEADER + source, *flags)


@pytest.fixture(scope="module")
def counter(build):
    """An object whose one program, `count`, adds to the variable `hits`."""

    def make(section, result=0):
        body = f"__sync_fetch_and_add(&hits, 1); return {result};"
        return build(f'long hits; SEC("{section}") int count(void *ctx) {{ {body} }}')

    return make
