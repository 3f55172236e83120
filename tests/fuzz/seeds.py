"""Sound inputs for each target, built from the project's own sources."""

import functools
import struct
import sys
import tempfile
from pathlib import Path

import zstandard

from bpfload.formats.elf.file import ElfFile
from bpfload.formats.image import Image
from bpfload.perfdata.records import PYTHON_ADDRESSES
from bpfload.trace.tables import slots
from guests.store import once, output
from support import CHECKOUT, compile_bpf, compile_go, compile_native, require
from support.mini_kernel import mini_kernel
from tests.record import handmade

HERE = Path(__file__).parent
RING_SIZE = 1 << 16
TRACED_ABIS = ("x86_64", "i386")
_BARE = ("-nostdlib", "-Wl,-z,noseparate-code,-z,max-page-size=16,--build-id=none")

PROBES = (
    "handle request->id request->urgent request->path:string pair.second count",
    "charge price request->next->halves[1][0] @total",
    "subject.c:35 $vars",
    "handle%return $retval",
)


@functools.cache
def program(*flags, compiler="gcc", source="subject.c"):
    return compile_native(source, *_BARE, *flags, compiler=compiler, base=HERE, machine="x86_64")


@functools.cache
def bpf_object(source, *flags):
    """Without its DWARF, which nothing reads."""
    built = compile_bpf(source, *flags, base=HERE, machine="x86_64")

    def strip(folder):
        output(require("llvm-strip"), "-g", built, "-o", folder / built.name)

    return (once(f"built/fuzz-{built.parent.name}", strip) / built.name).read_bytes()


GO_WINDOW = 192


@functools.cache
def go_program():
    """Its bytes, and the offsets of a function's record and of two types' descriptors."""
    image = Image(ElfFile.open(compile_go(CHECKOUT / "tests/sites/called.go", machine="x86_64")))
    (main,), (start,) = (image.symbols.named(name) for name in ("main.main", "runtime.types"))
    names = "*fs.PathError", "fs.PathError", "string"
    types = [image.info.go_types().named(name)[0] for name in names]
    places = [image.elf.file_offset(start.address + each.offset) for each in types[:2]]
    record = image.go_table.function_at(main.address).record_at
    return bytes(image.elf.data), [record, *places], main, [each.tag for each in types]


def go_tables():
    """Those three parts of the program, and then an error as a probe captures it."""
    data, places, _, tags = go_program()
    texts = (struct.pack("<QQ8s", tags[2], len(text), text) for text in (b"open", b"/x"))
    error = struct.pack("<4Q", tags[0], 1, tags[1], 0) + b"".join(texts)
    return [b"".join(data[at : at + GO_WINDOW] for at in places) + error]


def objects():
    probes = bpf_object("probes.bpf.c"), bpf_object("probes.bpf.c", "-g0", "-DNO_BTF")
    return [bpf_object("everything.bpf.c"), bpf_object("struct_ops.bpf.c"), *probes]


@functools.cache
def rust_objects():
    script, source = (HERE.parent / "planner" / name for name in ("rust_to_bpf.py", "generic.rs"))
    require("rustc")
    with tempfile.TemporaryDirectory() as folder:
        output(sys.executable, script, source, path := Path(folder, "generic.o"))
        output(require("llvm-strip"), "-g", path)
        return [path.read_bytes()]


def interpreters():
    """A library with the symbols by which CPython 3.12 is known."""
    source = "const long Py_Version = 0x30c01f0, _PyRuntime[8]; void _PyEval_EvalFrameDefault() {}"
    return [program("-g0", "-shared", "-fPIC", source=source).read_bytes()]


def linkable():
    return [bpf_object("../objects/second.bpf.c", "-DWITH_JUMPS")]


def btf():
    return [mini_kernel().btf.read_bytes()]


def programs():
    builds = (
        program(),
        program("-O0", "-gdwarf-4", "-static", "-fno-asynchronous-unwind-tables"),
        program("-gdwarf-5", compiler="clang"),
        program("-gdwarf-2", "-shared", "-fPIC"),
        program("-gz"),
    )
    return [path.read_bytes() for path in builds]


@functools.cache
def debug_sections(compiler):
    elf = ElfFile.open(program("-gdwarf-5", compiler=compiler))
    return {s.name.removeprefix(".debug_"): elf.contents(s) for s in elf.sections}


def entries():
    """The size of .debug_abbrev, a letter for the compiler, .debug_abbrev and .debug_info."""
    built = {name[0].encode(): debug_sections(name) for name in ("gcc", "clang")}
    return [
        struct.pack("<Hc5x", len(sections["abbrev"]), letter)
        + sections["abbrev"]
        + sections["info"]
        for letter, sections in built.items()
    ]


def modules():
    return [mini_kernel().module.read_bytes()]


def locations():
    expressions = (
        "55",  # a register
        "91 10 06 23 08",  # through the frame
        "55 93 04 31 9f 93 02 9e 02 0102 9d 10 00",  # pieces
        "75 00 74 7f 1e 08 03 24 12 16 1b 19 9f",  # arithmetic
        "75 00 30 2b 28 0400 31 2f 0100 32 9f",  # a choice
        "a3 01 54 a8 1d a5 05 1d 22 a8 00 9f",  # an entry value, and types
        "77 08 94 04 0e 0102030405060708 1a 14 17 15 01 9f",
    )
    return [bytes.fromhex(expression) for expression in expressions]


def definitions():
    sections = (
        "e=null_lseek file->f_inode->i_ino o=offset:x32 %di",
        "inlines=no;force=yes;perf_bpf_probe:e=vfs_*%return $retval @jiffies",
        "e=advance@fs.c $params",
        "e=fs.c:19 file[0].f_mode:b2@1/32",
        "e=do_sys_openat2:2 filename[1] how->mode@user",
        "module=widget;e=widget_ioctl+0 widget->level",
        "kprobe/vfs_read+0x4", "kretprobe.multi/vfs_*", "ksyscall/getppid", "?fexit/vfs_read",
        "tp/sched/sched_switch", "!syscalls:sys_enter_open*", "tp_btf/sys_enter", "xdp.frags",
        "uprobe/PROGRAM:handle+4", "usdt/PROGRAM:shop:sold", "exec=PROGRAM;e=charge price",
    )  # fmt: skip
    return [section.encode() for section in sections]


def conditions():
    return [b"r->id > 0x10 && (name ~ \"a*\\x41\" || !(%di:s32 << 2 & -3)) && t[1].x % 010 != 'c'"]


def settings():
    lines = (
        "number=-0x10",
        "choice=PIDTYPE_TGID",
        'setting={"halves": [[1, 2]], "real": 1.5, "type": 1, "flag": true, "text": "é"}',
        'table=[{"bytes": [1, 2]}, {"type": "PIDTYPE_PID"}]',
        "map:counts.value[0,2...3]=7,map:counts.value[all]=0x1",
    )
    return [line.encode() for line in lines]


def listings():
    return [(CHECKOUT / "examples/by_number.s").read_bytes(), (HERE / "directives.s").read_bytes()]


def line_tables():
    return [function.__code__.co_linetable for function in (recordings, _recording)]


def symbol_lists():
    return [mini_kernel().kallsyms.read_bytes()]


def recordings():
    files = [_recording(order) for order in "<>"]
    return [*(file.to_bytes() for file in files), _piped(files[0]), _piped(files[0], compress=True)]


def _recording(order):
    plain, raw = handmade.PLAIN, handmade.PLAIN | handmade.RAW
    # Counters, branches, user registers and stack, and a weight.
    rich = plain | 1 << 4 | 1 << 11 | 1 << 12 | 1 << 13 | 1 << 14
    events = ("cpu-clock", 1, 0, plain), ("a:b", 2, 7, raw), ("offcpu-time", 1, 10, raw)
    file = handmade.File(order, (*events, ("cycles", 0, 0, rich)))
    code = 0x10000 + ElfFile.open(program()).headers.entry
    file.comm(5, 5, "subject", misc=0x2000)
    file.mmap2(5, 0x10000, 0x1000, 0, str(program()))
    file.mmap3(5, 0x20000, 0x1000, 0, "[vdso]", bytes(range(20)))
    file.fork(6, 5, 6, 1)
    file.sideband(17, file.pack("QIHH", 2**64 - 2**30, 64, 1, 0) + handmade.text("bpf_prog_f"))
    file.sideband(2, file.pack("QQ", 1, 3))
    for line, name in enumerate(("py::C.f%3A:/a:b.py:12", "py::<module>:app.py:")):
        symbol = file.pack("QIHH", PYTHON_ADDRESSES[line], PYTHON_ADDRESSES.step, 0, 0)
        file.sideband(17, symbol + handmade.text(name))
    file.sample(5, 5, 2, 10, [code - 60, code + 9, 0x20010])
    file.sample(5, 5, 2, 10, [code, PYTHON_ADDRESSES[0], code + 9, PYTHON_ADDRESSES[1]])
    file.record(68, b"")
    file.sample(6, 6, 3, 1, [code], event=2, raw=bytes(range(16)))
    waited = file.pack("iiQ3Q", 5, 5, 1000, 2, handmade.USER, code)
    file.sample(5, 5, 4, 1, [], event=3, raw=waited)
    head = file.pack("QQiiQQ", 4, code, 5, 5, 5, 1)
    file.record(9, head + file.pack("12Q", 9, 0, 1, 1, 2, 3, 2, 16, code, code, 16, 7))
    file.sideband(4, file.pack("4iQ", 6, 5, 6, 5, 9))
    return file


def _piped(file, compress=False):
    stream = handmade.File()
    for number, (_, *attr) in enumerate(file.events, 1):
        stream.record(64, stream.attr(*attr) + stream.pack("Q", number))
    formats = b"name: b\nID: 7\nformat:\n\tfield:int x;\toffset:8;\tsize:4;\tsigned:1;\n"
    formats += b"\tfield:__data_loc char[] s;\toffset:12;\tsize:4;\tsigned:0;\n"
    stream.record(66, stream.pack("I4x", len(formats)))
    stream.data.append(formats)
    stream.record(80, stream.pack("QI", 6, 8) + handmade.text("x86_64"))
    stream.record(78, stream.pack("QQ", 2, 3) + handmade.text("offcpu-time"))
    stream.record(67, stream.pack("i24s", -1, bytes(range(20))) + handmade.text("/bin/absent"))
    if compress:
        stream.record(81, zstandard.compress(b"".join(file.data)))
    else:
        stream.data += file.data
    return b"PERFILE2" + stream.pack("Q", 16) + b"".join(stream.data)


def metric_words():
    return [
        b"[::1]:9435",
        b"https://u:p@collector:4318/v1/metrics",
        b"80,r->a.b:ip,$comm,entry(x[1])",
    ]


_CONTAINER = "a" * 64
CONTAINER_FILES = (
    f"run/containerd/io.containerd.runtime.v2.task/k8s.io/{_CONTAINER}/config.json",
    f"var/lib/docker/containers/{_CONTAINER}/config.v2.json",
    "var/lib/containers/storage/overlay-containers/containers.json",
)


def containers():
    path = f"/kubepods.slice/kubepods-pod{'b' * 32}.slice/crio-{_CONTAINER}.scope"
    contents = (
        '{"annotations": {"io.kubernetes.pod.name": "a"}, "Name": "/b", "Config": {"Labels": {}}}',
        f'[{{"id": "{_CONTAINER}", "names": ["c"]}}]',
    )
    return [f"{path}\n{each}".encode() for each in contents]


def rings():
    """A byte of flags, seven of padding, the position of the first record, and the records."""
    bpf = struct.pack("=I4x24sI4x8sI4x3s5x", 24, b"first", 8 | 1 << 30, b"dropped", 3, b"odd")
    perf = struct.pack("=IHHQI28s", 9, 0, 48, 1, 28, b"sample")
    perf += struct.pack("=IHHQQ", 2, 0, 24, 1, 5) + perf
    wrapping = RING_SIZE - 16
    return [
        struct.pack("=B7xQ", is_perf | way << 1, start) + records
        for is_perf, records in enumerate((bpf, perf))
        for way, start in enumerate((0, wrapping, wrapping))
    ]


def traces():
    """Each record follows its length. Together they make every call, with memory for each step."""
    calls = [slot for slot, _ in slots(TRACED_ABIS)]
    return [_trace(calls[at : at + 4]) for at in range(0, len(calls), 4)]


def _trace(calls):
    def record(kind, slot, rest=b"", number=2):
        body = struct.pack("=BxHIIiQ", kind, slot, 7, 0, number, 1000) + rest
        return struct.pack("=H", len(body)) + body

    memory = b"\2\0text\xc3\xa9\0\1".ljust(24, b"\1")
    captures = b"".join(struct.pack("=BBHI", step, 0, 24, 99) + memory for step in range(4))
    records = [record(2, 0, struct.pack("=4I16s", 7, 7, 0, 0, b"comm"))]
    for slot in calls:
        entry = record(0, slot, struct.pack("=6Q", *range(1, 7)) + captures)
        held = entry[2:] if slot % 2 else b""  # then it comes inside the exit
        records += [] if held else [entry]
        records.append(record(1, slot, struct.pack("=q", 2) + held + captures, len(held)))
    return b"".join([*records, record(3, 0, bytes(24)), record(5, 0, memory), record(4, 0)])
