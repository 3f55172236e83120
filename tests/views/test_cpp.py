"""C++'s containers, judged by the values that the program knows."""

from pathlib import Path

import pytest

import support
from bpfload.errors import ResolveError
from guests.store import conda_package
from tests.sites.helpers import expected, locations, observe, resolution

HERE = Path(__file__).parent
LIBCPP = "clang++ -stdlib=libc++"
QUICK = ["g++ -O0", "g++ -O2", "clang++ -O2", f"{LIBCPP} -O0", f"{LIBCPP} -O2"]
SLOW = [
    "clang++ -O0",
    "clang++ -O2 -fstandalone-debug",
    "clang++-19 -O0",
    "clang++-19 -O2",
    f"{LIBCPP} -O2 -fstandalone-debug",
    "g++ -O2 -D_GLIBCXX_USE_CXX11_ABI=0",
    "g++ -O2 -gdwarf-4 -fdebug-types-section",
    "g++ -O2 -flto",
    *(f"{newest} -O{level}" for newest in ("newest-g++", "newer-libc++") for level in (0, 2)),
]


def build(source, how):
    compiler, *flags = how.split()
    if compiler == "newest-g++":
        compiler = str(next(conda_package("gxx_linux-64", ">=15").glob("bin/*-gnu-g++")))
    if compiler == "newer-libc++":  # the last that clang 19 can compile
        prefix, compiler = conda_package("libcxx-devel", ">=20,<21"), "clang++-19"
        flags += ["-stdlib=libc++", "-nostdinc++", f"-isystem{prefix}/include/c++/v1"]
        flags += [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    return support.compile_native(source, "-std=c++20", *flags, compiler=compiler, base=HERE)


@pytest.mark.root
@pytest.mark.parametrize("how", [*QUICK, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)])
def test_values_are_the_programs_own(how):
    program = build("containers.cc", how)
    wanted = expected(program)
    assert len(wanted) > 25
    assert observe(program, wanted) == wanted


@pytest.mark.root
@pytest.mark.parametrize(
    "how",
    [
        how if how in ("g++ -O0", f"{LIBCPP} -O0") else pytest.param(how, marks=pytest.mark.slow)
        for how in (*QUICK, *SLOW)
        if "CXX11_ABI=0" not in how  # its list does not know its size, and has no view
    ],
)
def test_nodes_are_shown_in_the_order_of_their_iterators(how):
    program = build("nodes.cc", how)
    wanted = expected(program)
    assert observe(program, wanted) == wanted


@pytest.mark.guest("6.1", "6.12", "arm64")
@pytest.mark.slow_on("6.1", "6.12")
@pytest.mark.parametrize(
    "source", ["containers.cc", pytest.param("nodes.cc", marks=pytest.mark.slow)]
)
def test_in_a_guest(source):
    program = build(source, "g++ -O2")
    wanted = expected(program)
    assert observe(program, wanted) == wanted


@pytest.mark.slow
@pytest.mark.guest("6.1", "6.12")
def test_the_verifier_takes_many_trees_at_once(cli):
    source = f"""
        #include <set>
        struct Many {{ std::set<int> {", ".join(f"s{n}" for n in range(24))}; }};
        void take(const Many &a, const Many &b, const Many &c) {{}}
        int main() {{ Many many{{{{7}}}}; take(many, many, many); }}"""
    (row,) = cli("probe", "--json", "take a b c", "--", build(source, "g++ -O0")).rows("hit")
    assert [(each["s0"], each["s23"]) for each in row["args"].values()] == [([7], [])] * 3


@pytest.mark.root
@pytest.mark.parametrize("how", ["clang++-19 -O3", "g++ -O2"])
def test_the_result_of_a_private_function(how):
    """LLVM drops the rule that such a function returns the address of its result."""
    source = r"""
        extern "C" int printf(const char *, ...);
        struct Wide { long a, b, c; };
        volatile long total;
        __attribute__((noinline)) static Wide make(long n) { total = n * 3; return {n, total, -n}; }
        int main(int count, char **) {
            for (long n = count; n < 3 * count; n++) {
                Wide w = make(n);
                printf("[\"make%%return $retval.a $retval.b $retval.c\", %ld, %ld, %ld]\n",
                       w.a, w.b, w.c);
            }
        }"""
    program = build(source, f"{how} -fno-ipa-sra" if how.startswith("g++") else how)
    wanted = expected(program)
    assert observe(program, wanted) == wanted


def test_a_local_is_missing_until_its_line_has_built_it():
    source = """#include <string>
        int main() {
            std::string name = "x";
            return name.size();
        }"""
    program = build(source, "g++ -O0")
    before, after = (locations(program, f"main:{n} name", allow_missing=True) for n in (1, 2))
    assert before == [[None]] and after != [[None]]


def test_an_error_offers_whole_names():
    program = build("containers.cc", "g++ -O0")
    for definition, remedy in [("owners s.nam", "name"), ("maybe item->size", "sizes")]:
        with pytest.raises(ResolveError, match="has no member") as raised:
            resolution(program, definition)
        assert raised.value.remedy == remedy
    ((site,),) = [resolution(program, "owners s:raw", strings=True).sites]
    assert site.fetches[0].type.members[0].name == "__shared_ptr<Item, (__gnu_cxx::_Lock_policy)2>"
