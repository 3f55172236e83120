"""What bcc alone gets wrong, or would lose through bpfload."""

import pytest

import bpfload
from bpfload import bcc
from bpfload.testing import Sandbox
from tests.bcc.test_bcc import headers, merged_headers  # noqa: F401
from tests.kernel.helpers import NEW_MOUNTS, in_child, mount

pytestmark = [pytest.mark.root, pytest.mark.usefixtures("headers")]


def test_a_system_calls_parameters_arrive_whatever_the_functions_name():
    text = """
        #include <uapi/linux/ptrace.h>
        int kprobe__sys_kill(struct pt_regs *ctx, int pid, int signal) { return pid - signal; }
        int plain(struct pt_regs *ctx, int pid, int signal) { return pid - signal; }
        int syscall__kill(struct pt_regs *ctx, int pid, int signal) { return pid - signal; }
    """
    attach = {"plain": "ksyscall/kill", "syscall__kill": "ksyscall/kill"}
    spec = bcc.read(text=text, attach=attach)
    # bcc's own code for a name that it knows is the reference.
    reference = [insn[:5] for insn in spec.functions["syscall__kill"].insns]
    for name in ("kprobe__sys_kill", "plain"):
        assert [insn[:5] for insn in spec.functions[name].insns] == reference
        assert Sandbox(spec, attach=attach).call(name, 50, 9) == 41
    with pytest.raises(bpfload.UsageError, match="cannot serve all its hooks"):
        bcc.read(text=text, attach={"plain": ["ksyscall/kill", "kprobe/vfs_read"]})


def test_a_pinned_table_is_the_one_at_its_path(tmp_path):
    text = f"""
        BPF_TABLE_PINNED("hash", u32, u64, kept, 8, "{tmp_path}/kept");
        int f(void *ctx) {{ return 0; }}
    """

    def body():
        mount("bpf", tmp_path)
        with bcc.load(text=text) as session:
            session.maps["kept"][3] = 4
        with bcc.load(text=text) as session:
            assert session.maps["kept"][3] == 4

    in_child(body, NEW_MOUNTS)
