import subprocess
from pathlib import Path

import pytest

from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.kernel.events.sampling import split
from bpfload.kernel.runtime.process import Command
from bpfload.perfdata.attr import NATIVE
from bpfload.perfdata.samples import SampleFormat, encode
from bpfload.record.recorder import Recorder
from bpfload.stacks import unwind
from bpfload.stacks.symbolizer import Symbolizer
from bpfload.stacks.unwind import Unwinder
from support import require
from tests.record.helpers import names, observations, under

pytestmark = pytest.mark.root


@pytest.fixture
def stacks(compile_native):
    return compile_native("stacks.c")


def spinning():
    found = [o for o in observations() if names(o)[0] == "spin"]
    assert found
    return found


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ()),
        ("gcc", ("-no-pie", "-O0")),
        ("gcc", ("-static",)),
        ("gcc", ("-fno-asynchronous-unwind-tables", "-fno-unwind-tables")),
        ("clang", ("-fuse-ld=lld", "-Dnoipa=noinline")),
    ],
)
def test_stacks_lead_through_libc_to_main(cli, compile_native, compiler, flags):
    cli("record", "-g", "--", compile_native("busy.c", *flags, compiler=compiler))
    seen = observations()
    comparing = [o for o in seen if names(o)[0] == "compare"]
    assert comparing and under(comparing, "sort", "main") == comparing
    assert under(spinning(), "spin", "outer", "main") == spinning()


@pytest.mark.also_guest("arm64")
@pytest.mark.parametrize(
    ("way", "chains"),
    [
        ("signal", [("spin", "handler"), ("interrupted", "main")]),
        ("realigned", [("spin", "realigned", "main")]),
        ("noreturn", [("spin", "last_words", "never_returns", "main")]),
    ],
)
def test_awkward_frames(cli, stacks, way, chains):
    cli("record", "-g", "--", stacks, way)
    seen = spinning()
    for chain in chains:
        assert under(seen, *chain) == seen


def test_a_stack_beyond_the_copy_is_reported_with_its_remedy(cli, stacks):
    result = cli("record", "-g", "--", stacks, "deep")
    assert "lack their outermost frames" in result.stderr and "dwarf,32768" in result.stderr
    result = cli("record", "--call-graph", "dwarf,60000", "--", stacks, "deep")
    assert "warning" not in result.stderr
    assert under(spinning(), "spin", *["deep"] * 31, "main") == spinning()


@pytest.mark.filterwarnings("ignore:.*lack their outermost frames")
@pytest.mark.parametrize("way", ["noreturn", "deep"])
def test_the_extension_writes_the_samples_that_python_would(stacks, way, monkeypatch):
    rewritten, pairs, counts = Unwinder.rewritten, [], []

    def both_ways(unwinder, event, pid, data, start, end):
        done = rewritten(unwinder, event, pid, data, start, end)
        taken, too_deep = data[start : done.end], 0
        for (_, *old), (_, *new) in zip(split(taken), split(done.samples), strict=True):
            sample = SampleFormat(event, NATIVE).decode(taken[slice(*old)])
            with monkeypatch.context() as patch:
                patch.setattr(unwind, "walk_stack", lambda *_: (unwind._NEEDS_MORE, b"", b""))
                chain, user = unwinder.call_chain(sample)
            too_deep += user.out_of_stack and len(sample.user_stack) >= 8192
            if user.complete or user.out_of_stack:  # without rules, each way guesses as it likes
                pairs.append((done.samples[slice(*new)], encode(sample._replace(callchain=chain))))
        counts.append((done.sample_count, done.too_deep, too_deep))
        return done

    monkeypatch.setattr(Unwinder, "rewritten", both_ways)
    with Recorder(call_graph="dwarf", python=False) as recorder:
        recorder.spawn([stacks, way])
        recorder.wait()
    assert pairs and all(ours == expected for ours, expected in pairs)
    assert all(ours == expected for _, ours, expected in counts)
    assert any(count > 1 and (too_deep or way != "deep") for count, too_deep, _ in counts)


def test_inlined_frames_are_those_of_addr2line(cli, compile_native):
    program = compile_native("busy.c", "-no-pie")
    cli("record", "-g", "--", program)
    leaves = {o.sample.ip: o for o in observations(inlines=True) if o.stack[0].dso == str(program)}
    assert any(names(o)[:3] == ["mix", "spin", "outer"] for o in leaves.values())
    for address, seen in leaves.items():
        if not names(seen)[0].endswith("plt"):
            command = [require("addr2line"), "-fie", program, hex(address)]
            expected = subprocess.check_output(command, text=True).splitlines()[::2]
            assert names(seen)[: len(expected)] == expected
            flags = [frame.inlined for frame in seen.stack[: len(expected)]]
            assert flags == [True] * (len(expected) - 1) + [False]


def test_cpp_names_are_demangled(cli, compile_native):
    source = """
        namespace geo { template <class T> struct Grid {
            __attribute__((noipa)) T sum(int n) const
            { volatile T s = 0; while (n--) s = s + n; return s; }
        }; }
        int main() { return geo::Grid<long>().sum(50000000) == 1; }
    """
    cli("record", "--", compile_native(source, compiler="g++", suffix=".cc"))
    assert under(observations(), "geo::Grid<long>::sum")


def test_generated_code_is_named_by_its_map_file(cli, stacks):
    map_file = Path(cli("record", "--", stacks, "jit").stdout.strip())
    try:
        leaves = {(o.stack[0].symbol, o.stack[0].dso) for o in observations()}
    finally:
        map_file.unlink()
    assert ("JS:*hot loop.js:1", str(map_file)) in leaves


def test_a_watcher_keeps_names_after_the_process_has_exited(compile_native):
    source = '#include <stdio.h>\nint main(void) { printf("%p\\n", main); }'
    symbolizer = Symbolizer()
    with open("address", "w") as out, Command([compile_native(source)], stdout=out) as command:
        watcher = MappingWatcher(symbolizer, command.pid)
        command.release()
        command.wait()
    for change in watcher.take():
        symbolizer.apply(change)
    watcher.close()
    [frame] = symbolizer.user_stack(command.pid, [int(Path("address").read_text(), 16)])
    assert str(frame) == "main+0x0"


def test_stacks_of_32_bit_programs_are_said_to_be_short(cli, compile_native):
    source = """void _start(void) {
        for (volatile int i = 0; i < 30000000; i++);
        __asm__("int $0x80" :: "a"(1), "b"(0)); }"""
    program = compile_native(source, "-m32", "-nostdlib", "-static")
    try:
        subprocess.run([program], check=True)
    except OSError:
        pytest.skip("this kernel runs no 32-bit programs")
    assert "32-bit programs lack their callers" in cli("record", "-g", "--", program).stderr
