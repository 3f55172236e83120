"""Globals whose address varies: with the thread, or with where a file was loaded."""

import platform

import pytest

from bpfload.errors import ResolveError
from tests.sites.helpers import build, expected, observe, resolution

pytestmark = pytest.mark.root
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has them")

WORK = r"""
    #include <stdio.h>
    __thread struct { char first; long count; } shown __attribute__((aligned(64))) = {1, 7};
    static __thread volatile short hidden;
    __attribute__((noinline)) void look(void) { __asm__ volatile("" ::: "memory"); }
    void work(int n) {
        shown.count += n, hidden = -n;
        printf("[\"look shown.count hidden\", %ld, %d]\n", shown.count, hidden);
        look();
    }"""
THREADS = """
    #include <pthread.h>
    __thread char own[3]; void work(int);
    static void *run(void *n) { own[1] = 1; work((long)n); return 0; }
    int main(void) {
        pthread_t thread;
        work(10);
        pthread_create(&thread, 0, run, (void *)200), pthread_join(thread, 0);
        work(3000);
    }"""
RETURNS = """
    long count; static volatile int last;
    __attribute__((noinline)) int add(int n) { last = -n; return count += n; }"""
CALLER = "int add(int); int main(void) { add(5); add(6); }"


@on_x86
@pytest.mark.parametrize("how", ["gcc -O2", "gcc -static", "clang -O2 -no-pie -fuse-ld=lld"])
def test_thread_locals_of_a_program(how):
    program = build([THREADS, WORK], how, "-pthread")
    wanted = expected(program)
    assert wanted == {"look shown.count hidden": [[17, -10], [207, -200], [3017, -3000]]}
    assert observe(program, wanted) == wanted


@on_x86
def test_thread_locals_of_a_library():
    library = build(WORK, "gcc -O2 -shared -fPIC -ftls-model=initial-exec", name="libw.so")
    program = build(THREADS, "gcc -O2 -pthread", library)
    wanted = expected(program)
    assert observe(library, wanted, [program]) == wanted
    with pytest.raises(ResolveError, match="thread-local"):
        resolution(build(WORK, "gcc -O2 -shared -fPIC", name="libw.so"), "look hidden")


def test_members_and_scopes_after_an_at_sign(tmp_path):
    (source := tmp_path / "g.cc").write_text("""
        struct { int a, b[2]; } pair = {1, {2, 3}}; namespace inner { long pair = 4; }
        asm(".data; dotted.name: .long 5; .size dotted.name, 4; .text");
        int main(int pair, char **) { return 0; }""")
    wanted = {"main pair @pair.b[1] n=@inner::pair @dotted.name": [[1, 3, 4, 5]]}
    assert observe(build(source, "g++ -O0"), wanted) == wanted


@pytest.mark.parametrize("is_library", [False, True])
def test_globals_in_a_return_probe(is_library):
    if tuple(map(int, platform.release().split(".")[:2])) < (6, 6):
        pytest.skip("a uprobe learns its function's address from Linux 6.6")
    binary = build(RETURNS, "gcc -O2 -shared -fPIC", name="libr.so") if is_library else None
    program = build(CALLER, "gcc -O2", binary) if binary else build([RETURNS, CALLER], "gcc -pie")
    wanted = {"add%return $retval @count @last": [[5, 5, -5], [11, 11, -6]]}
    assert observe(binary or program, wanted, [program]) == wanted


@pytest.mark.guest("6.1")
def test_thread_locals_on_the_oldest_kernel():
    program = build([THREADS, WORK], "gcc -O2", "-pthread")
    assert observe(program, wanted := expected(program)) == wanted


@pytest.mark.guest("6.1")
def test_before_linux_6_6_the_entry_tells_where_they_are():
    seen = observe(build([RETURNS, CALLER], "gcc -pie"), ["add%return @count"])
    assert seen == {"add%return @count": [[5], [11]]}
