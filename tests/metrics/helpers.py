"""Runs `bpfload --metrics` beside a server of the test's own, and reads its metrics."""

import os
import platform
import re
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from guests.debian import Archive
from guests.store import once
from support import require
from support.cli import BPFLOAD

SERVED = Path(__file__).with_name("served.c")
# Each line starts one short process, from inside the cgroup as a service's own would.
LAUNCHER = 'while read -r line; do "$0" "$line"; done'
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url):
    with _DIRECT.open(url, timeout=60) as answer:
        return answer.read().decode()


def eventually(condition, seconds=60):
    """Give what `condition` gives, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.1)
    return result


def prometheus_programs():
    require("apt-get", "dpkg-deb")
    archive = Archive({"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()])
    return once("servers/prometheus", lambda to: archive.unpack(to, "prometheus")) / "usr/bin"


def check_with_promtool(page):
    command = [prometheus_programs() / "promtool", "check", "metrics"]
    checked = subprocess.run(command, input=page, text=True, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


class Served(subprocess.Popen):
    """served.c, running."""

    def __init__(self, *command, **options):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        self.ask(0)

    def ask(self, calls, size=1, path=b"/"):
        path = path if isinstance(path, bytes) else path.encode()
        self.stdin.write(b"%d %d %s\n" % (calls, size, path))
        self.stdin.flush()
        return int(self.stdout.readline())


class Scrape:
    def __init__(self, page):
        self.page, self.families = page, list(text_string_to_metric_families(page))
        self.types = {family.name: family.type for family in self.families}

    def samples(self, name, **wanted):
        every = (sample for family in self.families for sample in family.samples)
        return [s for s in every if s.name == name and wanted.items() <= s.labels.items()]

    def total(self, name, **wanted):
        return sum(sample.value for sample in self.samples(name, **wanted))

    def by(self, name, *labels, **wanted):
        """The samples' values, by one label or by a tuple of several."""
        found = {tuple(map(s.labels.get, labels)): s.value for s in self.samples(name, **wanted)}
        return found if labels[1:] else {key[0]: value for key, value in found.items()}


class Exporting:
    def __init__(self, process):
        self.process, self.said, self.output = process, [], ""
        self.url = re.search(r"http://\S+", self.hear("the metrics are at"))[0]

    def hear(self, text):
        """Read on to the next line of stderr that has this text."""
        for line in self.process.stderr:
            self.said.append(line)
            if text in line:
                return line
        raise AssertionError(f"{text!r} never came:\n{''.join(self.said)}")

    def scrape(self):
        return Scrape(get(self.url))

    @property
    def warnings(self):
        return [line for line in self.said if "warning: " in line]


@contextmanager
def exporting(*arguments, prefix=(), **options):
    """Run bpfload on a free port while a block does. Then `said` and `output` are whole."""
    command = [*prefix, *BPFLOAD, *map(str, arguments), "--metrics", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield (exporter := Exporting(process))
        finally:
            process.send_signal(signal.SIGTERM)
            rest, output = process.stderr.readlines(), process.stdout.read()
            print(*rest, sep="")
    exporter.said, exporter.output = exporter.said + rest, output
    assert process.returncode == 0, exporter.said
    assert not any("Traceback" in line for line in exporter.said), exporter.said


def until_traced(exporter, served, metric="bpfload_handle_total"):
    """Make calls with the path /poll, until one is seen."""
    before = exporter.scrape().total(metric)
    eventually(lambda: served.ask(1, 0, "/poll") and exporter.scrape().total(metric) > before)


def use_of(pid):
    """KiB of memory that no file backs, and descriptors."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return int(status["RssAnon"].split()[0]), len(os.listdir(f"/proc/{pid}/fd"))


def keeper_of(pid):
    """It is no child, but has a pidfd of its session's process."""
    for info in Path("/proc").glob("[0-9]*/comm"):
        try:
            if info.read_text() == "uprobe-keeper\n" and any(
                f"Pid:\t{pid}\n" in fd.read_text() for fd in (info.parent / "fdinfo").iterdir()
            ):
                return int(info.parent.name)
        except OSError:
            continue
    return None
