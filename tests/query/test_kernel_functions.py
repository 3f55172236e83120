"""fentry and fexit show what kprobes show, and that is what the program is written to do."""

import os
import subprocess
from collections import Counter, defaultdict

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.planner.fentry import MOST_ENTRIES
from bpfload.query.options import request_of
from bpfload.query.sites import find_sites

pytestmark = pytest.mark.root

PROGRAM = r"""
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>
static long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000 + t.tv_nsec;
}
int main(int argc, char **argv) {
    char bytes[64];
    int fd = open(argv[1], O_RDONLY | O_NOCTTY);
    if (read(fd, bytes, 3) != 3 || read(fd, bytes, 64) != 7)
        return 1;
    long start = now();
    usleep(20000);
    printf("%ld\n", now() - start);
}
"""
OPENS = f"do_sys_openat2 dfd filename:ustring how->mode if how->flags & {os.O_NOCTTY}"
DEFINITIONS = {
    "opens": OPENS,
    "opened": OPENS.replace(" ", "%return ($retval > 2) ", 1),
    "reads": "vfs_read%return count before=entry(*pos) after=*pos $retval",
    "sleeps": "hrtimer_nanosleep%return rqtp $duration",
}


@pytest.fixture(scope="module")
def target():
    target = live_target()
    target.debug_file = lambda module=None: None
    return target


@pytest.mark.parametrize(
    "has_dwarf",
    [
        pytest.param(False, marks=pytest.mark.guest("6.1", "arm64")),
        pytest.param(True, marks=[pytest.mark.guest("6.12"), pytest.mark.slow]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*inlined cop")
def test_values_at_entry_and_return(compile_native, tmp_path, capfd, target, has_dwarf):
    target, path = live_target() if has_dwarf else target, tmp_path / "ten"
    path.write_bytes(bytes(10))
    definitions = [f"{name}={text}" for name, text in DEFINITIONS.items()]
    definitions += [f"force=yes;forced_{each}" for each in definitions]
    seen, kinds = defaultdict(list), set()
    with bpfload.Query(request_of(*definitions), target) as query:
        query.spawn([compile_native(PROGRAM, "-static"), path])
        for hit in query:
            seen[hit.probe].append(list(hit.args.values()))
        outer = int(capfd.readouterr().out)
        for each in query._session.sites:
            kinds |= {(each.site.force, str(each.point).partition("/")[0])} if each.site else set()
    assert kinds == {(False, "fentry"), (False, "fexit"), (True, "kprobe"), (True, "kretprobe")}
    for prefix in ("", "forced_"):
        assert seen[prefix + "opens"] == [[-100, str(path), 0]]
        assert seen[prefix + "opened"] == [[1, -100, str(path), 0]]
        assert seen[prefix + "reads"][-2:] == [[3, 0, 3, 3], [64, 3, 10, 7]]
        [[asked, duration]] = seen[prefix + "sleeps"]
        assert 20_000_000 == asked <= duration <= outer

    [plain], [forced] = (find_sites(text, target) for text in (OPENS, f"force=yes;{OPENS}"))
    assert (plain.entry_probe.kind, forced.entry_probe.kind) == ("fentry", "kprobe")


@pytest.mark.slow
@pytest.mark.guest("6.1", "6.12", "arm64")
@pytest.mark.filterwarnings("ignore::bpfload.BpfWarning")
def test_the_kernel_takes_every_fentry_that_is_planned(target):
    names = Counter(target.traceable_functions())
    chosen = sorted(name for name, count in names.items() if count == 1 and "." not in name)[::1200]
    chosen = [f"{name} $params" for name in chosen[:MOST_ENTRIES]]
    chosen = [text for text in chosen if find_sites(text, target)[0].entry_probe.kind == "fentry"]
    with bpfload.Query(request_of(*chosen), target) as query:
        assert query.spawn(["ls", "/"], stdout=subprocess.DEVNULL).wait() == 0
        points = [str(site.point) for site in query._session.sites if site.site]
    assert len(points) == len(chosen) > 15 and all(p.startswith("fentry/") for p in points)
