"""Descendants that outlive the command, and detaching from another thread."""

import os
import signal
import threading

import pytest

import bpfload
from tests.kernel.helpers import NEW_MOUNTS, NEW_PIDS, in_child

pytestmark = pytest.mark.root
GETPPID = "tp/syscalls/sys_enter_getppid"
# The child says its pid and waits for its input to end. Then each generation leaves the next.
DAEMON = r"""
#include <stdio.h>
#include <unistd.h>
int main(void)
{
    if (fork())
        return 3;
    setsid();
    dprintf(1, "%d", getpid());
    getchar();
    for (int i = 0; i < 40 && !fork(); i++)
        getppid();
}
"""


@pytest.mark.parametrize("namespaces", [0, NEW_PIDS | NEW_MOUNTS])
def test_descendants_that_outlive_the_command(counter, compile_native, namespaces):
    path, daemon = counter(GETPPID), compile_native(DAEMON)

    def body():
        (its_input, gate), (said, its_output) = os.pipe(), os.pipe()
        with bpfload.load(path) as session:
            session.spawn([daemon], stdin=its_input, stdout=its_output)
            assert session.wait() == 3
            assert session.survivors() == [int(os.read(said, 20))]
            session.outlast_descendants()
            assert session.wait(0.05) is None
            os.close(gate)
            assert session.wait() == 3
            assert session.variables["hits"] == 40 and session.survivors() == []

    in_child(body, namespaces)


def test_several_threads_detach_at_once(counter, workload, waiting):
    with bpfload.load(counter(f"uprobe/{workload}:work")) as session:
        process = waiting("wait call 5")
        session.follow(process.pid)
        threads = [threading.Thread(target=session.detach) for _ in range(4)]
        for thread in threads:
            thread.start()
        session.detach()
        process.communicate()
        for thread in threads:
            thread.join()
        assert session.variables["hits"] == 0


def test_a_python_without_pidfd_functions(counter, waiting, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    path = counter(GETPPID)

    def body():
        with bpfload.load(path) as session:
            process = waiting("wait")
            session.follow(process.pid).send_signal(signal.SIGTERM)
            assert process.wait() == -signal.SIGTERM

    in_child(body, NEW_PIDS)
