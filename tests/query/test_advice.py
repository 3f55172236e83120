"""What `probe` advises must be something that `probe` can do."""

import re
from functools import partial

import pytest

import bpfload
from support import CHECKOUT
from support.cli import BPFLOAD

# BTF serves as well here, and an emulated guest takes long to index the kernel's DWARF.
HIDING = 'mount -t tmpfs none /usr/lib/debug && exec "$@"'
WITHOUT_DWARF = ["unshare", "-m", "sh", "-c", HIDING, "sh", *BPFLOAD]


@pytest.mark.guest("6.12")
def test_a_hook_that_fires_in_other_tasks(cli):
    probe = partial(cli, "probe", "tcp_retransmit_skb", program=WITHOUT_DWARF)
    warning = probe("--", "true").stderr
    assert ("another task" in warning, "probe_0" in warning) == (True, False)
    (option,) = re.findall(r"; (-\S+)", warning)
    assert not probe(option, "--", "true").stderr


@pytest.mark.parametrize(
    ("definition", "remedy"),
    [
        ("handle%return retval", "$retval, in single quotes"),
        ("handle%return if  > 5ms", "if the shell took a $NAME"),
        ("handle if r->path == \u201c/\u201d", "plain quotes"),
    ],
)
def test_what_a_shell_or_an_editor_has_changed(compile_native, definition, remedy):
    program = compile_native(CHECKOUT / "examples/demo/server.c")
    with pytest.raises(bpfload.BpfError) as raised:
        bpfload.ProbeExecution(definition, binary=program)
    assert remedy in raised.value.remedy
