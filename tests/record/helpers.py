"""perf as an oracle, and small ways to look at a recording."""

import html
import os
import re
import subprocess
import time
import warnings
from pathlib import Path

import bpfload
from support import require

_HEAD = re.compile(r"\s*(.*?) +(-?\d+)/(-?\d+) +(\d+)\.(\d{9}): +(\d+) +(\S+): ?(.*)")
_FRAME = re.compile(r"\s*[0-9a-f]+ (.*?) \(([/\[].*|bpf_\w+)\)$")


def perf(*arguments, quiet=True, **options):
    command = [require("perf"), "--buildid-dir", os.environ["PERF_BUILDID_DIR"], *arguments]
    result = subprocess.run(list(map(str, command)), capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    assert not (quiet and result.stderr), f"perf complains: {result.stderr}"
    return result.stdout


def perf_record(*arguments):
    return perf("record", "-q", "--no-bpf-event", "-o", "perf.data", *arguments, quiet=False)


def perf_script(path="perf.data", *arguments, quiet=True):
    """(comm, pid, tid, time, period, event, [(symbol, dso)]) for each sample."""
    fields = "comm,pid,tid,time,period,event,ip,sym,dso"
    flags = ("-i", path, "--ns", "--no-inline", "-F", fields, *arguments)
    text = perf("script", *flags, quiet=quiet).decode()
    samples = []
    for line in text.splitlines():
        if head := not line.startswith("\t") and _HEAD.match(line):
            comm, pid, tid, seconds, fraction, period, event, line = head.groups()
            samples.append(
                (comm, int(pid), int(tid), int(seconds + fraction), int(period), event, [])
            )
        if frame := _FRAME.match(line):
            samples[-1][-1].append(_comparable(*frame.groups()))
    return samples


def as_perf_script(rows):
    return [
        (
            *(row[key] for key in ("comm", "pid", "tid", "time_ns", "period", "event")),
            [_comparable(f["symbol"], f["dso"]) for f in row["stack"] if not f["inlined"]],
        )
        for row in rows
    ]


def _comparable(symbol, dso):
    # perf numbers PLT entries in the order of their relocations, which glibc does not keep to.
    # It also lets _init, which has no size, reach over some. objdump is the oracle for those.
    if symbol in (None, "[unknown]", "_init") or symbol.endswith("plt") or dso == "[vdso]":
        symbol = None
    # Other processes' BPF programs run in ours. perf makes a file of each function.
    dso = "[bpf]" if dso and dso.startswith("bpf_") else dso
    return symbol and symbol.partition("@")[0], dso or "[unknown]"


def assert_agree(ours, theirs):
    """Sample for sample, up to aliases in glibc and the kernel."""
    assert ours, "there are no samples"
    assert [sample[:-1] for sample in ours] == [sample[:-1] for sample in theirs]
    for mine, other in zip(ours, theirs, strict=True):
        if any("execve" in str(symbol) for symbol, _ in mine[-1]):
            continue  # perf still resolves the caller by the mappings that execve has dropped
        assert [dso for _, dso in mine[-1]] == [dso for _, dso in other[-1]], (mine, other)
        for (symbol, dso), (expected, _) in zip(mine[-1], other[-1], strict=True):
            assert (
                symbol == expected or None in (symbol, expected) or _aliases(dso, symbol, expected)
            )
            assert symbol == expected or not dso.startswith(_OURS), (symbol, expected)


_OURS = ("/tmp", os.path.expanduser("~"))


def _aliases(dso, *names):
    if dso.startswith("/"):
        digits = build_id(dso)
        command = ["nm", f"/usr/lib/debug/.build-id/{digits[:2]}/{digits[2:]}.debug"]
    else:
        command = ["cat", "/proc/kallsyms"]
    lines = (line.split() for line in subprocess.check_output(command, text=True).splitlines())
    symbols = [(line[0], line[2].partition("@")[0]) for line in lines if len(line) > 2]
    return set.intersection(*({at for at, name in symbols if name == wanted} for wanted in names))


def build_id(path):
    notes = subprocess.check_output([require("readelf"), "-n", path], text=True)
    return re.search(r"Build ID: (\w+)", notes)[1]


def observations(event=None, path="perf.data", inlines=False):
    with bpfload.PerfData(path) as data:
        seen = bpfload.Profile(data, inlines=inlines)
        return [o for o in seen if event in (None, o.sample.event.name)]


def so_far():
    """The samples of a recording that is still being written. Its size would not tell of any."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return observations() if os.path.exists("perf.data") else []


def records(kind, path="perf.data"):
    with bpfload.PerfData(path) as data:
        return [record for record in data if isinstance(record, kind)]


def names(seen):
    return [frame.symbol for frame in seen.stack]


def under(seen, *callers):
    """The samples whose stacks have these functions, innermost first, with none between."""
    wanted = " ".join(["", *callers, ""])
    return [o for o in seen if wanted in " ".join(["", *map(str, names(o)), ""])]


def total(seen):
    return sum(o.sample.period for o in seen)


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


def dom_in_browser(page, script):
    """The text of a page's body, once a script at its end has run."""
    Path("driven.html").write_text(page.replace("</body>", script + "</body>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update --user-data-dir=profile"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [require("chromium"), *flags.split(), Path("driven.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
