"""Places where a plain reading shows something false. The programs themselves say what is true."""

import subprocess

import pytest

import bpfload
from support import SHARED, require
from tests.sites.helpers import OUT_OF_REACH, build, observe, resolution, sites

pytestmark = pytest.mark.root

SHARED_ERROR_PATH = """
    #include <errno.h>
    #include <unistd.h>
    struct link { int fd, state, error; };
    #define NOTE_FAILURE(l, n) if (n < 0 && errno != EAGAIN) { l->error = errno; \\
        if (errno != EINTR && l->state == 3) l->state = 5; }
    static int send_one(struct link *l, char *p) { int n = write(l->fd, p, 1);
        NOTE_FAILURE(l, n)
        return n; }
    static int take_one(struct link *l, char *p) { int n = read(l->fd, p, 1);
        NOTE_FAILURE(l, n)
        return n; }
    static int (*volatile calls[])(struct link *, char *) = {send_one, take_one};
    int main(void) { struct link l = {-1, 3}; char c = 0;
        for (int i = 0; i < 5; i++) calls[i > 1](&l, &c);
        return 0; }"""

ENDS_A_BRANCH = """volatile int total; __attribute__((noipa)) void f(int n, int unused) {
    if (__builtin_expect(n, 1)) { total = 1;
        unused = 44; }
    total = 2; }
    int main(void) { f(0, 0); }"""

ALSO_INLINED = """volatile int total; int add(int n) { return total += n; }
    int (*volatile call)(int) = add;
    int main(void) { add(1), add(2); call(3); return 0; }"""


def fault(name):
    return require(SHARED / "faults" / name)


@pytest.mark.parametrize("how", ["gcc -O2", "gcc -O3", "gcc -Os", "clang -O2", "clang-19 -O2"])
def test_a_parameter_whose_slot_is_filled_late(how):
    check_slots(build(fault("assigned.c"), how, OUT_OF_REACH), is_plain_given="gcc" in how)


@pytest.mark.guest("arm64")
@pytest.mark.parametrize("how", ["gcc -O2", "clang -O2"])
def test_a_parameter_whose_slot_is_filled_late_on_arm64(how):
    check_slots(build(fault("assigned.c"), how, OUT_OF_REACH), is_plain_given="gcc" in how)


def check_slots(program, is_plain_given):
    passed = {"send_len len": [12], "clamp_put n": [-5, 12], "plain_put n": [12]}
    passed |= {"twice_put n": [12], "twice_put:2 n": [12]}
    seen = observe(program, passed, allow_missing=True)
    for definition, values in passed.items():
        for (given,), value in zip(seen[definition], values, strict=True):
            assert given in (None, value), definition
    assert seen["plain_put n"] == [[12]] or not is_plain_given


def test_a_doubtful_value_is_missing_unless_it_is_asked_for(cli):
    program = build(fault("random15.c"), "clang-19 -O2 -fwrapv -w", OUT_OF_REACH)

    def probe(definition, *flags):
        result = cli("probe", "--json", "-x", program, definition, *flags, "--", program)
        return [row["args"]["v55"] for row in result.rows("hit")], result.stderr

    values, said = probe("random15.c:57 v55")
    assert values == [None] * 3 and "doubtful=yes" in said
    for asking in (["random15.c:57 v55", "--doubtful"], ["doubtful=yes;random15.c:57 v55"]):
        values, said = probe(*asking)
        assert values == [-5, 13, 12] and "v55 may be wrong" in said  # the program has 13 each time


@pytest.mark.parametrize(("key", "errors"), [("", 3), ("doubtful=yes;", 0)])
def test_an_object_learns_that_a_doubtful_value_is_missing(compile_bpf, key, errors):
    program = build(fault("random15.c"), "clang-19 -O2 -fwrapv -w")
    counter = compile_bpf(f"""
        int hits, errors;
        __attribute__((section("{key}exec={program};at=random15.c:57 v55"), used))
        int count(void *ctx, int err, char v55) {{ hits++; errors += err == 2; return 0; }}
        char LICENSE[] __attribute__((section("license"), used)) = "GPL";""")
    with bpfload.load(counter) as session:
        assert session.spawn([program]).wait() == 0
        assert (session.variables["hits"], session.variables["errors"]) == (3, errors)


@pytest.mark.parametrize("how", ["clang -O2", "clang-19 -O2"])
def test_each_copy_in_an_unrolled_loop_is_a_hit(how):
    source = """volatile long total;
        __attribute__((noinline)) void sink(long n) { total += n; }
        static inline void twice(long n) { sink(n); sink(-n); }
        int main(void) { for (int i = 0; i < 3; i++) {
            sink(7 * i);
            twice(i + 10); } }"""
    seen = observe(build(source, how), ["source.c:5 i", "twice"])
    assert seen == {"source.c:5 i": [[0], [1], [2]], "twice": [[]] * 3}


@pytest.mark.parametrize("how", ["g++ -O0", "g++ -O2", "clang++ -O2", "clang++-19 -O0"])
def test_a_coroutine_a_thunk_and_a_destructor_are_called_once(how):
    wanted = {"ticker": [[]], "Conn::send n": [[5]], "Conn::~Conn": [[]]}
    assert observe(build(fault("coroutine.cc"), how, "-std=c++20"), wanted) == wanted


def test_a_coroutine_whose_resumption_is_inlined_is_called_once():
    source = fault("coroutine.cc").read_text().replace("F Task", "static Task")
    assert observe(build(source, "clang++-19 -O2 -std=c++20"), ["ticker"]) == {"ticker": [[]]}


@pytest.mark.parametrize("how", ["gcc -O2", "gcc -O2 -flto"])
def test_an_error_path_that_gcc_folded_is_no_call(how):
    program = build(SHARED_ERROR_PATH, how)
    dump = subprocess.check_output([require("readelf"), "--debug-dump=info", program], text=True)
    assert dump.count("(DW_TAG_inlined_subroutine)") == 2, "gcc no longer splits the functions"
    seen = observe(program, ["send_one", "take_one"])
    assert seen == {"send_one": [[]] * 2, "take_one": [[]] * 3}


def test_a_call_between_functions_that_one_macro_defines_is_a_call():
    source = """volatile int total;
        #define BOTH static inline void inner(int n) { total = n; } \\
            __attribute__((noipa)) void outer(int n) { inner(n); }
        BOTH
        int main(void) { outer(4); }"""
    assert observe(build(source), ["inner n"]) == {"inner n": [[4]]}


def test_the_hits_of_a_glob_are_named_by_their_function(cli):
    program = build(fault("getters.c"))
    command = ["-x", program, "get_*", "--", program]
    lines = cli("probe", *command).stdout.splitlines()
    assert sorted(line.split()[-1] for line in lines) == ["get_a", "get_b"]
    rows = cli("probe", "--json", *command).rows("hit")
    assert sorted(row["probe"] for row in rows) == ["get_a", "get_b"]
    rows = cli("probe", "--json", "-x", program, "both=get_*", "--", program).rows("hit")
    assert [row["probe"] for row in rows] == ["both"] * 2


def test_a_count_without_debug_info_says_that_it_may_be_short(cli):
    def probe(program, *flags):
        return cli("probe", "-x", program, "add", *flags, "--", program)

    described, bare = build(ALSO_INLINED), build(ALSO_INLINED, "gcc -O2 -g0")
    (whole,) = probe(described, "--json", "--count-by=$probe").rows()
    assert whole["count"] == 3 and "may_be_short" not in whole
    result = probe(bare, "--json", "--count-by=$probe")
    assert [(row["count"], row["may_be_short"]) for row in result.rows()] == [(1, True)]
    assert "inlined copies of add cannot be seen without debug info" in result.stderr
    assert [row["may_be_short"] for row in probe(bare, "--json").rows()] == [True]
    assert probe(bare, "--count-by=$probe").stdout.endswith("add     [may be short]\n")
    assert probe(bare).stdout.endswith(" add\n[hits of add may be missing]\n")
    assert probe(bare, "--json", "--if=0").rows() == [{"kind": "short", "probe": "add"}]
    assert not resolution(bare, "inlines=no;add").warnings


def test_only_the_functions_that_lack_debug_info_may_be_short():
    found = {site.function: site for site in sites(build(ALSO_INLINED), "*")}
    assert found["_start"].may_be_short and not found["add"].may_be_short


def test_a_count_that_may_be_over_says_so_and_has_no_values(cli):
    program = build(ENDS_A_BRANCH)  # whose line 3 never runs
    command = ["-x", program, "source.c:3 n", "--", program]
    (hit,) = cli("probe", "--json", *command).rows()
    assert hit["may_be_over"] and hit["args"] == {"n": None}
    assert cli("probe", *command).stdout.endswith("[may be a false hit]\n")
    assert cli("probe", "--count-by=$probe", *command).stdout.endswith("[may be over]\n")
    assert sites(program, "source.c:3")[0].may_be_over
    assert not sites(program, "source.c:4")[0].may_be_over


@pytest.mark.parametrize("level", [0, 2])
def test_rust_enums_show_their_variant(cli, tmp_path, level):
    (source := tmp_path / "kinds.rs").write_text("""
        #[derive(Debug)] enum Shape { Dot, Line(i64), Box { wide: u8, tall: i16 } }
        #[derive(Debug)] struct All { shape: Shape, flag: Option<bool>, letter: Option<char>,
            nested: Option<Option<u32>>, outcome: Result<u128, ()> }
        #[inline(never)] fn show(all: &All) { println!("{:?}", std::hint::black_box(all)); }
        fn main() { for n in [0u8, 1, 2, 2] { show(&All {
            shape: match n { 0 => Shape::Dot, 1 => Shape::Line(-4),
                _ => Shape::Box { wide: 3, tall: -9 } },
            flag: [None, Some(false), Some(true)][n as usize],
            letter: if n == 1 { None } else { Some('a') },
            nested: [None, Some(None), Some(Some(7))][n as usize],
            outcome: if n == 0 { Ok(1 << 70) } else { Err(()) } }) } }""")
    program = tmp_path / "kinds"
    rustc = [require("rustc"), "-g", "-Awarnings", f"-Copt-level={level}", source, "-o", program]
    subprocess.run(rustc, check=True)
    members = "all.shape all.flag all.letter all.nested all.outcome"
    hits = tmp_path / "hits"
    printed = cli(
        "probe", "-x", program, f"kinds::show {members}", "-o", hits, "--", program
    ).stdout
    respelled = [(" { w", "{w"), (" }", "}"), (": ", "="), ("'a'", "97")]
    for old, new in respelled:
        printed = printed.replace(old, new)
    wanted = [line[len("All { ") : -1].replace(",", "") for line in printed.splitlines()]
    seen = [line.partition("show ")[2].replace(",", "") for line in hits.read_text().splitlines()]
    assert seen == wanted and len(seen) == 4
    counting = ["--json", "-x", program, "kinds::show", "--count-by=all.shape"]
    rows = cli("probe", *counting, "--", "sh", "-c", f"{program} > /dev/null").rows("count")
    assert [(row["count"], row["key"]["all.shape"]) for row in rows] == [
        (2, {"Box": {"wide": 3, "tall": -9}}), (1, "Dot"), (1, {"Line": -4}),
    ]  # fmt: skip
