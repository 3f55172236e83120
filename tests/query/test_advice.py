"""What `probe` advises must be something that `probe` can do."""

import re
from functools import partial

import pytest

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
