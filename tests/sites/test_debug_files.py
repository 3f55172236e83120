"""Debug info as it is shipped. Each form must give what the plain binary gives."""

import functools
import http.server
import logging
import random
import shutil
import subprocess
import threading

import pytest

from bpfload import progress
from bpfload.errors import BpfError, BpfWarning, ResolveError
from bpfload.formats.abi import arch
from bpfload.formats.dwarf import index
from bpfload.formats.elf.file import ElfFile
from bpfload.planner.prologue import prologue
from bpfload.target import Target
from support import require
from tests.sites.helpers import HERE, build, observe, sites

DEFINITIONS = [
    "inlined r->id delta",
    "members r->points[2].y r->across",
    "stacked ninth",
    "globals file_origin.y",
    "locals:10 table[3]",
    "matrix.c:162 i",
]


def summary(binary):
    target = Target(arch.X86_64)
    return [
        (s.function, s.file_offset, s.file, s.line, [(f.type.name, f.location) for f in s.fetches])
        for definition in DEFINITIONS
        for s in sites(binary, definition, target, allow_missing=True)
    ]


def run(tool, *arguments, **options):
    subprocess.run([require(tool), *arguments], check=True, **options)


@pytest.fixture(autouse=True)
def _no_servers(monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


@pytest.fixture
def program(tmp_path):
    return shutil.copy(build("matrix.c"), tmp_path / "app")


def strip_into(program, debug, *flags):
    debug.parent.mkdir(parents=True, exist_ok=True)
    run("objcopy", "--only-keep-debug", program, debug)
    run("objcopy", "--strip-all", *flags, program)


@pytest.mark.parametrize("codec", ["zlib-gnu", "zlib", "zstd"])
def test_compressed(program, codec):
    plain = summary(program)
    run("objcopy", f"--compress-debug-sections={codec}", program)
    assert program.stat().st_size < build("matrix.c").stat().st_size
    assert summary(program) == plain


@pytest.mark.parametrize("folder", [".", ".debug"])
@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_debuglink(tmp_path, folder, build_id):
    program = shutil.copy(build("matrix.c", f"gcc -O2 -Wl,--build-id={build_id}"), tmp_path / "app")
    plain, debug = summary(program), tmp_path / folder / "app.debug"
    strip_into(program, debug, f"--add-gnu-debuglink={debug}")
    assert summary(program) == plain
    run(
        "objcopy",
        "--only-keep-debug",
        build("matrix.c", f"gcc -O1 -Wl,--build-id={build_id}"),
        debug,
    )
    with pytest.raises(ResolveError, match="from another build"):
        sites(program, "members r")


@pytest.mark.root
def test_a_stripped_program_runs_under_its_probes(program, tmp_path):
    strip_into(program, tmp_path / "app.debug", f"--add-gnu-debuglink={tmp_path}/app.debug")
    assert observe(program, ["members r->id"]) == {"members r->id": [[-7], [-8]]}


def test_build_id(program, tmp_path, monkeypatch):
    plain, digits = summary(program), ElfFile.open(program).build_id.hex()
    strip_into(program, tmp_path / f"store/.build-id/{digits[:2]}/{digits[2:]}.debug")
    with pytest.raises(ResolveError, match="has no debug info"):
        sites(program, "members")
    monkeypatch.setenv("BPFLOAD_DEBUG_PATH", str(tmp_path / "store"))
    assert summary(program) == plain


@pytest.mark.parametrize("flags", [[], ["--dwarf-5"]])
def test_dwz(program, tmp_path, flags):
    other = shutil.copy(build("matrix.c", "gcc -O1"), tmp_path / "other")
    plain = summary(program)
    run("dwz", *flags, "-m", "shared", "-r", program.name, other.name, cwd=tmp_path)
    assert b"other_half" in (tmp_path / "shared").read_bytes()
    assert summary(program) == plain
    (tmp_path / "shared").unlink()
    with pytest.raises(BpfError, match="dwz moved it to shared"):
        summary(program)


@pytest.mark.parametrize(
    ("how", "packer"), [("gcc -gdwarf-4", "dwp"), ("clang -gdwarf-5", "llvm-dwp")]
)
def test_split_dwarf_in_a_package(tmp_path, how, packer):
    source = HERE / "matrix.c"
    (tmp_path / "first.c").write_text("int first(int n) { return n; }")
    run(*how.split(), "-O2", "-g", "-gsplit-dwarf", "-c", "first.c", source, cwd=tmp_path)
    run("gcc", "first.o", "matrix.o", "-o", "app", cwd=tmp_path)
    loose = summary(tmp_path / "app")
    run(packer, "-o", "packed", "first.dwo", "matrix.dwo", cwd=tmp_path)
    (tmp_path / "matrix.dwo").unlink()
    with pytest.raises(ResolveError, match=r"split debug info is missing.*matrix.dwo"):
        sites(tmp_path / "app", "members r")
    (tmp_path / "packed").rename(tmp_path / "app.dwp")
    assert summary(tmp_path / "app") == loose


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the folder that it gives."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("DEBUGINFOD_URLS", f"{address}/empty {address}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield tmp_path / "www"
        httpd.shutdown()


def test_debuginfod(program, server):
    plain = summary(program)
    served = server / f"buildid/{ElfFile.open(program).build_id.hex()}/debuginfo"
    strip_into(program, served)
    assert summary(program) == plain
    served.unlink()
    assert summary(program) == plain


def test_debuginfod_that_sends_another_build(program, server):
    served = server / f"buildid/{ElfFile.open(program).build_id.hex()}/debuginfo"
    strip_into(program, served)
    shutil.copy(build("matrix.c", "gcc -O1"), served)
    with pytest.warns(BpfWarning, match="another build"), pytest.raises(ResolveError):
        sites(program, "members r")


def test_the_index_is_cached_and_a_damaged_one_costs_only_time(program, tmp_path, monkeypatch):
    plain = summary(program)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "_CACHE_FROM", 0)
    assert summary(program) == plain
    with monkeypatch.context() as patch:
        patch.delattr(index.DebugInfo, "_scan")
        assert summary(program) == plain
    for entry in (tmp_path / "cache/bpfload/dwarf").iterdir():
        entry.write_bytes(entry.read_bytes()[:-3])
    assert summary(program) == plain


def test_long_work_reports_progress(program, monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "bpfload.progress"):
        sites(program, "members")
    last = [record for record in caplog.records if record.task == "indexing functions"][-1]
    assert last.done == last.total > 0


@pytest.mark.parametrize("how", ["gcc -O2", "clang -O2 -gdwarf-4"])
def test_damage_gives_an_answer_or_an_error(how, tmp_path, rounds=60):
    original, rng = ElfFile.open(build("matrix.c", how)), random.Random(1)
    sections = [s for s in original.sections if s.name.startswith((".debug", ".eh_frame", ".sym"))]
    refused = 0
    for _ in range(rounds):
        data, section = bytearray(original.data), rng.choice(sections)
        for _ in range(rng.choice([1, 5, 40])):
            data[section.offset + rng.randrange(section.size)] = rng.choice(
                [0, 255, rng.randrange(256)]
            )
        (tmp_path / "app").write_bytes(data)
        target = Target(arch.X86_64)
        for definition in [*DEFINITIONS, "by_value p.lo", "locals:10 divided gone"]:
            try:
                prologue(sites(tmp_path / "app", definition, target)[0], arch.X86_64)
            except BpfError:
                refused += 1
    assert 0 < refused < rounds * len(DEFINITIONS)
