"""Each way to install gives a working bpfload, in a clean environment outside the checkout."""

import configparser
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from bpfload._version import VERSION
from support import CHECKOUT, require, unavailable

CALLS = 7
PROGRAM = f"""
#include <time.h>
#include <unistd.h>
__attribute__((noipa)) void step(int number) {{ getppid(); }}
int main(void)
{{
	for (int number = 0; number < {CALLS}; number++)
		step(number);
	while (clock() < CLOCKS_PER_SEC / 5)
		for (volatile int spin = 0; spin < 1000000; spin++);
}}
"""
COUNTER = """
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
long calls;
SEC("syscalls:sys_enter_getppid") int count(void *ctx) { calls++; return 1; }
char LICENSE[] SEC("license") = "GPL";
"""
SCRIPT = """
from bpfload.script import on
@on("step")
def halve(number):
    print(-number // 2)
"""
FRAME = """
import sys, bpfload
with bpfload.probe("step number") as query:
    query.spawn(sys.argv[1:])
    print(query.to_pandas()["number"].tolist())
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def claimed_pythons():
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    return re.findall(r"Python :: (3\.\d+)", setup["metadata"]["classifiers"])


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for python in filter(None, candidates):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    unavailable(f"needs Python {version}")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The committed files and no others, so that one forgotten by git is missed here too."""
    require("git", CHECKOUT / ".git")
    clone = tmp_path_factory.mktemp("clone")
    run("git", "-c", "safe.directory=*", "clone", "--quiet", CHECKOUT / ".git", clone)
    return clone


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return {path.suffix: path for path in folder.iterdir()}


WAYS = ("wheel", "sdist", "git")
PYTHONS = ("oldest", "newest", "conda-oldest", "conda-newest")
IN_CI = (("wheel", "newest"), ("sdist", "oldest"))
INSTALLS = [
    pytest.param(each, id="-".join(each), marks=() if each in IN_CI else pytest.mark.slow)
    for each in itertools.product(WAYS, PYTHONS)
]
NEWEST_IN_CONDA = "3.14"
NEED_EXTRAS = ("events.arrays", "query.frames", "metrics.prometheus", "metrics.otlp")
OLD_CAPSTONE = "capstone==5.0.3"  # the oldest that setup.cfg allows
# The wheel has the optimised extension. The other ways are spared the time that it takes.
UNOPTIMISING_CC = """sh -c 'exec cc "$@" -O0 -g0' cc"""
# conda-forge builds Python against old kernel headers, and so without these.
AS_IN_CONDA = """\
import os; vars(os).pop("pidfd_open", None); vars(os).pop("memfd_create", None)
import signal; vars(signal).pop("pidfd_send_signal", None)
"""


def install(way, python, dist, repository, home, extras=""):
    """Return the bin folder of a new environment with bpfload in it. `extras` are a wheel's."""
    oldest, *_, newest = claimed_pythons()
    if python.startswith("conda"):
        version = oldest if python == "conda-oldest" else NEWEST_IN_CONDA
        create = [require("micromamba"), "create", "--yes", "--prefix", home, "--override-channels"]
        run(*create, "--channel", "conda-forge", f"python={version}")
    else:
        version = oldest if python == "oldest" else newest
        run(find_python(version), "-m", "venv", "--without-pip", home)
    requirement = {
        "wheel": ["--only-binary=:all:", f"{dist['.whl']}{extras}", OLD_CAPSTONE],
        "sdist": [dist[".gz"]],
        "git": [f"git+file://{repository}"],
    }[way]
    compiler = {"CC": "false" if way == "wheel" else UNOPTIMISING_CC}
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    run(*pip, "install", "--no-compile", *requirement, env=os.environ | compiler, cwd=home)
    if (way, python) == ("wheel", "newest"):
        (home / f"lib/python{version}/site-packages/as_in_conda.pth").write_text(AS_IN_CONDA)
    return home / "bin"


@pytest.fixture(scope="module", params=INSTALLS)
def scripts(request, dist, repository, tmp_path_factory):
    return install(*request.param, dist, repository, tmp_path_factory.mktemp("install") / "home")


def import_every_module(scripts, but=()):
    """Return where the package lies."""
    walk = f"""if True:
        import bpfload, bpfload._native, importlib, pkgutil
        for module in pkgutil.walk_packages(bpfload.__path__, "bpfload."):
            if not module.name.endswith({("__main__", *but)}):
                importlib.import_module(module.name)
        print(bpfload.__file__)
    """
    return run(scripts / "python", "-c", walk, cwd=scripts)


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, dist):
    tracked = run("git", "ls-files", "bpfload", cwd=repository).splitlines()
    with zipfile.ZipFile(dist[".whl"]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {*tracked, "bpfload/_native.abi3.so"}
    assert "bpfload/py.typed" in shipped
    assert "-cp310-abi3-" in dist[".whl"].name


def test_the_wheel_needs_only_libc_and_promises_no_more_than_it_keeps(dist, tmp_path):
    with zipfile.ZipFile(dist[".whl"]) as wheel:
        extension = wheel.extract("bpfload/_native.abi3.so", tmp_path)
    dynamic = run(require("readelf"), "--dynamic", extension)
    assert re.findall(r"\((?:NEEDED|RUNPATH|RPATH)\).*\[(.*)\]", dynamic) == ["libc.so.6"]
    # A manylinux tag would name a version of glibc, and only auditwheel may give one.
    assert dist[".whl"].name.endswith(f"-linux_{os.uname().machine}.whl")


def test_a_failed_build_fails_the_install_and_says_what_is_needed(dist, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
    command = [*pip, "--target", tmp_path, dist[".gz"]]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CC": "no-cc"})
    assert done.returncode == 1
    assert "apt install gcc libc6-dev python3-dev" in done.stderr
    assert not list(tmp_path.iterdir())


def test_it_starts_and_every_module_imports(scripts, tmp_path):
    assert VERSION in run(scripts / "bpfload", "--version", cwd=tmp_path)
    assert VERSION in run(scripts / "python", "-m", "bpfload", "--version", cwd=tmp_path)
    assert "--no-guard" in run(scripts / "bpfload", "completion", "bash", cwd=tmp_path)
    assert import_every_module(scripts, but=NEED_EXTRAS).startswith(str(scripts.parent))


@pytest.mark.root
def test_a_script_and_a_ready_tool_need_no_compiler(scripts, compile_native, cli, tmp_path):
    (tmp_path / "steps.py").write_text(SCRIPT)
    alone = {"program": [scripts / "bpfload"], "env": {"PATH": str(scripts)}, "cwd": tmp_path}
    assert not shutil.which("clang", path=scripts)
    printed = cli("run", "steps.py", "--", compile_native(PROGRAM), **alone).stdout
    assert printed.split() == [str(-number // 2) for number in range(CALLS)]
    opened = cli("tools", "opensnoop", "--", "/bin/cat", "steps.py", **alone).stdout
    assert "steps.py" in opened


@pytest.mark.root
def test_the_main_commands_work(scripts, compile_bpf, compile_native, cli, tmp_path):
    program = compile_native(PROGRAM)

    def bpfload(*arguments):
        return cli(*arguments, program=[scripts / "bpfload"], cwd=tmp_path)

    counted = bpfload("run", "--json", compile_bpf(COUNTER), "--", program)
    assert [row["value"] for row in counted.rows("variable")] == [CALLS]

    options = "--json", "--max-overhead=50", "-x", program
    probed = bpfload("probe", *options, "step number", "--", program)
    assert [row["args"]["number"] for row in probed.rows("hit")] == list(range(CALLS))
    trees = bpfload("calls", "--json", "--depth=1", "main", "--", program).rows("call")
    assert [row["args"]["number"] for row in trees if row["function"] == "step"] == [*range(CALLS)]
    assert re.search(r"jit .* mov ", bpfload("explain", "--jit", compile_bpf(COUNTER)).stdout)

    traced = bpfload("trace", "--json", "--", program)
    names = [row["name"] for row in traced.rows("syscall", stream="stderr")]
    assert names.count("getppid") == CALLS

    stopped = bpfload("trace", "--json", "--max-events", "1", "--", "sleep", "1000")
    assert len(stopped.rows("syscall", stream="stderr")) == 1

    bpfload("record", "--", program)
    samples = bpfload("report", "--json").rows("sample")
    assert "main" in {sample["stack"][0]["symbol"] for sample in samples}


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("python", ["oldest", "conda-newest"])
def test_the_extras_install_and_work(python, dist, repository, compile_native, cli, tmp_path):
    extras = "[metrics,otlp,numpy,pandas]"
    scripts = install("wheel", python, dist, repository, tmp_path / "home", extras)
    assert import_every_module(scripts).startswith(str(scripts.parent))
    program, pushes = compile_native(PROGRAM), []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            pushes.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        exports = "--metrics", "0", "--otlp", f"127.0.0.1:{server.server_port}"
        words = "probe", "step", "--by", "number", *exports, "--", program
        served = cli(*words, program=[scripts / "bpfload"], cwd=tmp_path)
        server.shutdown()
    assert "/metrics" in served.stderr
    assert b"step" in pushes[-1]
    assert run(scripts / "python", "-c", FRAME, program, cwd=tmp_path) == f"{[*range(CALLS)]}\n"
