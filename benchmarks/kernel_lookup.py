"""Looking up a probe in Debian's vmlinux, beside `perf probe -D`."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row

_PLAIN = (
    "null_lseek file->f_mode offset", "do_sys_openat2 how->flags dfd", "do_exit code",
    "tcp_sendmsg sk->sk_err size", "do_mmap file->f_mode len", "vfs_statx dfd flags",
    "ext4_create dir->i_ino mode", "ip_rcv skb->len", "bio_endio bio->bi_opf",
    "try_to_wake_up p->pid state",
)  # fmt: skip
_INLINED = (
    "new_sync_read len", "new_sync_write len", "do_open nd", "exit_notify tsk",
    "tcp_ack_update_window sk", "do_anonymous_page vmf", "context_switch rq", "exec_binprm bprm",
    "ext4_dio_read_iter iocb", "ep_poll ep",
)  # fmt: skip
_WIDELY_INLINED = (
    "file_inode", "kref_put", "kfree_skb", "find_first_bit", "lowmem_page_address",
    "check_copy_size", "ERR_PTR", "folio_test_head", "folio_test_large", "_cond_resched",
)  # fmt: skip
# Definitions of like cost, the fewest sites of each, and our share of perf's time with no cache.
_CASES = ((_PLAIN, 1, 0.6), (_INLINED, 1, 0.6), (_WIDELY_INLINED, 300, 1.0))
_MORE_SITES = {"file_inode": 400}


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    """`scale` definitions in one command. Beyond ten they repeat, and repeats cost less."""
    import support

    vmlinux, cache = support.kernel("6.1").vmlinux, scratch / "cache"
    environment = {"XDG_CACHE_HOME": str(cache)}

    def forget() -> None:
        shutil.rmtree(cache, ignore_errors=True)

    for choices, fewest, share in _CASES:
        definitions = [choices[number % len(choices)] for number in range(scale)]
        ours = [BPFLOAD, "sites", "--json", "--vmlinux", vmlinux, *definitions]
        perf = ["perf", "probe", "-k", vmlinux, "--max-probes", "1000"]
        perf += [word for definition in definitions for word in ("-D", definition)]
        least = [_MORE_SITES.get(definition, fewest) for definition in definitions]
        found = _has_sites(definitions, least)
        goals = [Goal("wall", "perf probe", share), Goal("memory", "perf probe", 1.0)]
        if share < 1:
            goals.append(Goal("wall", "perf probe", 0.3, subject="bpfload, again"))
        yield Row(
            f"Look up `{definitions[0]}`{f' and {scale - 1} more' * (scale > 1)} in vmlinux",
            [
                Contestant("bpfload", ours, found, forget, environment),
                Contestant("bpfload, again", ours, found, None, environment),
                Contestant("perf probe", perf, _defines(sum(least)), turns=5),
            ],
            goals,
            turns=15 if share < 1 else 5,  # the margin is less than the spread of single runs
        )


def _has_sites(definitions: Sequence[str], least: Sequence[int]) -> Callable[[Outcome], None]:
    def check(outcome: Outcome) -> None:
        sites = Counter(json.loads(line)["function"] for line in outcome.stdout.splitlines())
        for definition, fewest in zip(definitions, least, strict=True):
            assert sites[definition.split()[0]] >= fewest, sites

    return check


def _defines(fewest: int) -> Callable[[Outcome], None]:
    def check(outcome: Outcome) -> None:
        assert sum(line.startswith("p:") for line in outcome.stdout.splitlines()) >= fewest

    return check
