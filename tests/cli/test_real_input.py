"""Input as people bring it gives the clean result, or a message that names the cause."""

import codecs
import os
import shutil
import subprocess

import pytest

import bpfload
from bpfload.errors import BpfError
from bpfload.formats.abi import arch
from bpfload.formats.kallsyms import Kallsyms
from bpfload.lang.definitions import parse_definition
from bpfload.objects.sections import parse_section
from bpfload.sites.resolve import resolve
from bpfload.target import Target
from support import CHECKOUT, require
from tests.planner.helpers import HEAD, result_of
from tests.record import handmade

FOLDER = "mes données (1) 日本"
SUM = """
long total;
SEC("exec=PROGRAM;asked=ask number")
int add(void *ctx, int err, int number) { total += number; return 0; }
"""
SETTINGS = """
const volatile int number;
const volatile unsigned long long wide;
const volatile bool flag;
const volatile enum { RED = -1, GREEN = 7 } colour;
const volatile char name[8];
SEC("syscall") int test(void *ctx)
{
    return number + (wide >> 60) + flag + colour + (unsigned char)name[1];
}
"""
SAVED_AS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "both, and no last newline": lambda data: (
        codecs.BOM_UTF8 + data.rstrip().replace(b"\n", b"\r\n")
    ),
}


@pytest.fixture(params=SAVED_AS)
def resave(request):
    return SAVED_AS[request.param]


@pytest.fixture
def folder(tmp_path, caller):
    """With a program and a source in it."""
    folder = tmp_path / FOLDER
    (folder / "sub").mkdir(parents=True)
    shutil.copy(caller, folder / "café")
    (folder / "sum é.c").write_text(HEAD + SUM.replace("PROGRAM", f"{folder}/café"))
    return folder


@pytest.fixture(scope="module", params=["C", "plain C", "POSIX", "absent", "latin-1"])
def locale(request, tmp_path_factory):
    """An environment."""
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("LC_", "LANG"))}
    if request.param != "latin-1":
        return (
            plain
            | {
                "C": {"LC_ALL": "C", "PYTHONUTF8": "0"},
                "plain C": {"LC_ALL": "POSIX"},
                "POSIX": {"LANG": "POSIX"},
                "absent": {"LANG": "xx_YY.UTF-8"},
            }[request.param]
        )
    home = tmp_path_factory.mktemp("locales")
    require("/usr/share/i18n/locales/de_DE")
    subprocess.run([require("localedef"), "-ide_DE", "-fISO-8859-1", home / "de_DE"], check=True)
    return plain | {"LOCPATH": str(home), "LC_ALL": "de_DE"}


def bare_target():
    return Target(arch.by_name(os.uname().machine))


def places(definition, target, **where):
    sites = resolve(parse_definition(definition, **where), target).sites
    return [(site.address, [fetch.location for fetch in site.fetches]) for site in sites]


@pytest.mark.root
def test_awkward_paths_in_any_locale(cli, folder, locale):
    command = ["sh", "-c", 'echo "$LC_CTYPE,$PYTHONUTF8" >seen; ./café 5 alone']
    cli("run", "--json", "-o", "out é", "sum é.c", "--", *command, cwd=folder, env=locale)
    assert '"value": 10' in (folder / "out é").read_text()
    assert (folder / "seen").read_text().strip() == "," + locale.get("PYTHONUTF8", "")


def test_output_is_in_the_terminals_encoding(cli, locale):
    message = cli("inspect", "é日.o", status=1, env=locale).stderr
    shown = {
        "C": r"\xc3\xa9\xe6\x97\xa5.o",  # ASCII, as Python's UTF-8 mode is turned off
        "de_DE": "é\udce6\\u0097\udca5.o",  # the same bytes, but for a control character
    }
    assert shown.get(locale.get("LC_ALL"), "é日.o") in message


@pytest.mark.root
def test_profiling_at_an_awkward_path(cli, folder, monkeypatch):
    monkeypatch.setenv("PERF_BUILDID_DIR", str(folder / "copies"))
    cli("record", "-o", "a b.data", "--", "./café", "1000000", "alone", cwd=folder)
    assert "café;" in cli("report", "--folded", "-i", f"{folder}/sub/../a b.data").stdout


def test_a_parent_is_that_of_a_links_target(folder, tmp_path, monkeypatch):
    """link/../x is not ./x, which here is another file."""
    monkeypatch.chdir(tmp_path)
    os.symlink(folder / "sub", "link")
    shutil.copy(shutil.which("true"), "café")
    (tmp_path / "sum é.c").write_text("")
    assert list(bpfload.read("link/../sum é.c").programs) == ["add"]
    [site] = resolve(parse_definition("main", binary="link/../café"), bare_target()).sites
    assert os.path.samefile(site.binary, folder / "café")


def test_debug_info_beside_a_links_target(folder, tmp_path, caller):
    objcopy = require("objcopy")
    subprocess.run([objcopy, "--only-keep-debug", "café", "é b.debug"], cwd=folder, check=True)
    subprocess.run([objcopy, "-S", "--add-gnu-debuglink=é b.debug", "café"], cwd=folder, check=True)
    os.symlink(f"{FOLDER}/café", tmp_path / "link")
    expected = places("ask number", bare_target(), binary=str(caller))
    assert places("ask number", bare_target(), binary=str(tmp_path / "link")) == expected
    (folder / "é b.debug").unlink()
    with pytest.raises(BpfError, match="no debug info"):
        places("ask number", bare_target(), binary=str(tmp_path / "link"))


@pytest.mark.root
@pytest.mark.parametrize("flags", [["-g"], ["-g", "--remove-section=.BTF*"], ["-x"]], ids=" ".join)
def test_stripped_objects(compile_bpf, tmp_path, flags):
    stripped = tmp_path / "stripped.o"
    whole = compile_bpf(HEAD + SETTINGS)
    subprocess.run([require("llvm-strip"), *flags, whole, "-o", stripped], check=True)
    assert result_of(stripped, constants={"number": "-0x10", "flag": "true"}) == -15 % 2**32


def test_what_needs_btf_says_so(compile_bpf, mini_kernel):
    table = 'struct { __uint(type, 2); __uint(max_entries, 1); } table SEC(".maps");'
    with pytest.raises(BpfError, match="compile with -g"):
        bpfload.read(compile_bpf(HEAD + table, "-g0"))
    with pytest.raises(BpfError, match="compile with -g"):
        bare = compile_bpf(HEAD + SETTINGS, "-g0")
        bpfload.plan(bare, mini_kernel.target(), constants={"colour": "GREEN"})


@pytest.mark.root
@pytest.mark.parametrize(
    ("name", "value", "result"),
    [
        ("number", "0x1F", 31),
        ("number", "0X1f", 31),
        ("number", "-5", -5),
        ("number", "-0x10", -16),
        ("number", " +7\t", 7),
        ("number", "1_000", 1000),
        ("wide", "0xffffffffffffffff", 15),
        ("flag", "true", 1),
        ("flag", "False", 0),
        ("flag", "1", 1),
        ("colour", "GREEN", 7),
        ("colour", "RED", -1),
        ("colour", "7", 7),
        ("name", "a b", ord(" ")),
        ("name", "12", ord("2")),
        ("name", "é", 0xA9),
    ],
)
def test_values(compile_bpf, name, value, result):
    assert result_of(compile_bpf(HEAD + SETTINGS), constants={name: value}) == result % 2**32


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("number", "010", "0o52"),
        ("number", "1,5", "not a valid"),
        ("number", "", "not a valid"),
        ("number", "0x80000000", "out of range"),
        ("wide", "-1", "out of range"),
        ("flag", "2", "out of range"),
        ("colour", "GREN", "try: GREEN"),
        ("name", "12345678", "too long"),
    ],
)
def test_values_that_are_refused(compile_bpf, mini_kernel, name, value, cause):
    with pytest.raises(BpfError, match=cause):
        bpfload.plan(compile_bpf(HEAD + SETTINGS), mini_kernel.target(), constants={name: value})


def test_spaces_and_tabs_in_a_definition(mini_kernel):
    target = mini_kernel.target()
    clean = places("inlines=no;e=null_lseek file->f_mode o=offset:x32", target)
    for loose in (
        "\t inlines = no ; e = null_lseek \t file->f_mode\t\to=offset:x32 \r\n",
        "inlines=no;e=null_lseek file -> f_mode o = offset : x32",
        "inlines=no;e=null_lseek\N{NO-BREAK SPACE}file->f_mode o=offset:x32",
    ):
        assert places(loose, target) == clean


def test_a_star_is_a_glob_in_the_point_and_follows_a_pointer_after_it():
    loose = parse_definition("inlines = no ; e = *_lseek *file f = *file")
    assert loose == parse_definition("inlines=no;e=*_lseek (*file) f=(*file)")


@pytest.mark.parametrize(
    ("loose", "clean"),
    [
        (" kprobe/ vfs_read + 4\t", "kprobe/vfs_read+4"),
        ("syscalls : sys_enter_read ", "syscalls:sys_enter_read"),
        ("tp/sched / sched_switch", "tp/sched/sched_switch"),
        ("uprobe//a b/c: main", "uprobe//a b/c:main"),
    ],
)
def test_spaces_in_a_section(loose, clean):
    assert parse_section(loose) == parse_section(clean)


@pytest.mark.parametrize("section", ["kprobe/0x1" + "0" * 16, "uprobe/x:0x8" + "0" * 15])
def test_an_address_never_wraps(section):
    with pytest.raises(BpfError, match="names no place"):
        parse_section(section)


def test_either_name_of_a_register(mini_kernel):
    target = mini_kernel.target()
    short, long = {
        "x86_64": ("%ax %di %sp %r8", "%rax %RDI %rsp %r8"),
        "aarch64": ("%x0 %x29 %x30", "%X0 %fp %lr"),
    }[mini_kernel.machine]
    assert places(f"null_lseek {long}", target) == places(f"null_lseek {short}", target)


@pytest.mark.parametrize("name", ["ax", "rax", "%RAX"])
def test_either_name_of_a_register_to_step_with(cli, name):
    listing = "r0 = *(u64 *)(r1 + 80); exit"
    result = cli("step", "-q", "--arch=x86_64", f"--reg={name}=7", "-", input=listing)
    assert "result: 7" in result.stdout


@pytest.mark.root
def test_values_and_conditions_in_any_locale(cli, compile_bpf, compile_native, locale):
    """What is typed reaches the kernel as the same bytes."""
    program = compile_native(
        "__attribute__((noipa)) void say(char *text) {} int main(int n, char **v) { say(v[1]); }"
    )
    arguments = ["-x", program, "say text", "--if", 'text == "é日"', "--", program, "é日"]
    hits = cli("probe", "--json", *arguments, env=locale).rows("hit")
    assert [hit["args"] for hit in hits] == [{"text": "é日"}]
    settings = ["--set", " name =é", "--set", "colour= GREEN", "--set", "number=0x10"]
    result = cli("step", "-q", compile_bpf(HEAD + SETTINGS), *settings, env=locale)
    assert f"result: {0xA9 + 7 + 16} " in result.stdout


def test_the_lines_of_a_source(cli, resave, tmp_path):
    lines = ["int main(int n)", "{", "\treturn n + 1;", "}"]
    source = tmp_path / "x.c"
    source.write_bytes(resave("\n".join([*lines, ""]).encode()))
    subprocess.run([require("gcc"), "-g", source, "-o", tmp_path / "x"], check=True)
    rows = cli("sites", "--json", "--lines", "-x", tmp_path / "x", "main").rows("line")
    assert {row["line"]: row["text"] for row in rows}[3] == lines[2]


def test_an_empty_listing_is_pointed_out(cli, tmp_path):
    assert "no code" in cli("asm", "-", "-o", tmp_path / "x.o", input="").stderr


def test_a_listing(cli, resave, tmp_path):
    clean = CHECKOUT / "examples/by_number.s"
    (tmp_path / "saved.s").write_bytes(resave(clean.read_bytes()))
    cli("asm", clean, "-o", tmp_path / "clean.o")
    cli("asm", tmp_path / "saved.s")
    assert (tmp_path / "saved.o").read_bytes() == (tmp_path / "clean.o").read_bytes()


def test_a_source(resave, tmp_path):
    def code(data):
        (tmp_path / "x.c").write_bytes(data)
        insns = bpfload.read(tmp_path / "x.c").functions["test"].insns
        return [(insn[:5], insn.source) for insn in insns]

    clean = (HEAD + SETTINGS).encode()
    assert code(resave(clean)) == code(clean)


def test_a_kallsyms_file(cli, resave, tmp_path):
    start = 2**64 - 2**31
    clean = b"%x T first\n%x T _etext\n%x t second\t[module]\n" % (start, start + 32, start + 64)
    assert Kallsyms(resave(clean)).symbols == Kallsyms(clean).symbols
    file = handmade.File()
    chain = (2**64 - 128, start + 70, start + 8)
    module = file.pack("iiQQQ", -1, 0, start + 64, 64, 0) + handmade.text("[module]")
    file.sideband(1, module, misc=1)
    file.record(9, file.pack("QQiiQQ4Q", 1, chain[1], 5, 5, 1, 1, 3, *chain), misc=1)
    file.save(tmp_path / "perf.data")
    (tmp_path / "kallsyms").write_bytes(resave(clean))
    folded = cli("report", "--folded", "--kallsyms", "kallsyms", cwd=tmp_path).stdout
    assert "first;second" in folded.replace("_[k]", "")
