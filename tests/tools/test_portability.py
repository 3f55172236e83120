"""The tools compile for kernels that no test runs them on."""

import pytest

import bpfload
from bpfload.kernel.host.target import live_target, read_btf
from support import kernel

# BTF describes all of their points. The others' tracepoints need tracefs.
FROM_BTF = "biolatency", "execsnoop", "runqlat", "tcpconnect", "tcplife", "tcpretrans"


@pytest.mark.root
@pytest.mark.parametrize("name", ["biolatency", "oomkill", "runqlat", "tcpretrans"])
def test_this_kernels_verifier_accepts_it(name):
    results = bpfload.check(bpfload.find_tool(name))
    assert results and not any(result.error or result.skipped for result in results)


@pytest.mark.parametrize("name", ["tcpconnect", "tcplife"])
def test_it_compiles_for_this_kernel(name):
    assert not bpfload.plan(bpfload.find_tool(name)).warnings


@pytest.mark.slow
def test_they_compile_for_arm64():
    target = bpfload.Target(live_target(arch="arm64").arch, btf=read_btf(kernel("arm64").vmlinux))
    for name in FROM_BTF:
        assert not bpfload.plan(bpfload.find_tool(name), target, system_wide=True).warnings
