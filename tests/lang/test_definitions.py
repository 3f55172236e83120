import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfload.errors import UsageError
from bpfload.lang import ir
from bpfload.lang.definitions import parse_definition, parse_probe
from bpfload.lang.locations import ImplicitPointer, InMemory, Literal
from bpfload.lang.model import Argument, Where
from bpfload.lang.syntax import Formatted, Index, MemberOf, Name, Number
from bpfload.objects.hooks import Cgroup, Xdp


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("f", {"function": "f"}),
        ("f+0x10", {"function": "f", "offset": 16}),
        ("f:3@a.c", {"function": "f", "line": 3, "file": "a.c"}),
        ("f@a.c%return", {"function": "f", "file": "a.c", "is_return": True}),
        ("fs/open.c:12", {"file": "fs/open.c", "line": 12}),
        ("libstdc++/x.h:12", {"file": "libstdc++/x.h", "line": 12}),
        ("0x401000", {"address": 0x401000}),
        ("ns::A::f:2", {"function": "ns::A::f", "line": 2}),
        (r"A::operator\+\=", {"function": "A::operator+="}),
        (r"f<long\ int>", {"function": "f<long int>"}),
        ("memcpy@@V2", {"function": "memcpy", "file": "V2"}),
    ],
)
def test_points(text, fields):
    assert parse_probe(f"e={text}").point == Where(**fields, text=text)


def test_a_whole_definition():
    probe = parse_probe(
        "exec=/a b/é; inlines=no;args=struct;"
        "perf_bpf_probe:e = f \t p=a->b[0x2].c:string@user  %rax"
    )
    assert (probe.name, probe.binary, probe.inlines, probe.args_struct) == (
        "e",
        "/a b/é",
        False,
        True,
    )
    path = MemberOf(Index(MemberOf(Name("a"), "->", "b"), Number(2)), ".", "c")
    assert probe.args[0] == Argument("p", Formatted(path, "string", None, True), is_named=True)
    assert parse_probe(str(probe)) == probe


def test_names_come_from_the_last_member_unless_they_collide():
    probe = parse_definition("f how->flags a->id b->id v[0] @g %di")
    assert [a.name for a in probe.args] == ["flags", "a->id", "b->id", "v", "g", "di"]


@pytest.mark.parametrize(
    ("text", "expressions"),
    [
        ("a *p %di &x -1 +8(%di):u32 @g", ["a", "p[0]", "%di", "&x", "-1", "+8(%di):u32", "@g"]),
        ("a*b a * b (a %b) a -> b [ 1 ] : u8", ["a * b", "a * b", "a % b", "a->b[1]:u8"]),
        ("(a) b (T)b (u8) b (a)-b", ["a", "b", "(T)b", "(u8)b", "a - b"]),
        ("a?x:s (a?(x:s):u) p[010]", ["a ? x : s", "a ? (x:s) : u", "p[8]"]),
        ("((const struct hdr *)buf)->len", ["((struct hdr *)buf)->len"]),
        (
            'container_of(p, struct s, m.n) (s == "a; b")',
            ["container_of(p, struct s, m.n)", 's == "a; b"'],
        ),
    ],
)
def test_where_an_argument_ends(text, expressions):
    probe = parse_definition(f"f {text}")
    assert [str(argument.expression) for argument in probe.args] == expressions
    assert parse_definition(str(probe)) == parse_definition(f"f {text.replace(' *p', ' p[0]')}")


def test_an_error_points_at_its_place():
    with pytest.raises(UsageError) as caught:
        parse_definition("f a (b + ) c")
    assert caught.value.excerpt == "f a (b + ) c\n         ^"


def test_nodes_and_hooks_of_different_classes_differ():
    assert Xdp("a") != Cgroup("a") and len({Xdp("a"), Cgroup("a"), Xdp("a"), ("a",)}) == 3
    assert ir.Const(1) != (1,) and ir.Reg("a") != Literal("a") and ir.Const(1) == ir.Const(1)
    assert InMemory(ir.Const(0), True) != ImplicitPointer(ir.Const(0), 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("exe=a;e=f", "try: exec"),
        ("inlines=maybe;e=f", "inlines=yes"),
        ("exec=a;module=b;e=f", "both"),
        ("g:e=f", "group"),
        ("1e=f", "C identifier"),
        ("e=", "where to probe"),
        ("e=f+1:2", "only one"),
        ("e=f%ret", "return"),
        ("e=f:1x", "not a number"),
        ("e=f a->", "bad argument"),
        ("e=f a[i", "bad argument"),
        ("e=f a:u7", "unknown type"),
        ("e=f a:b9@0/8", "container"),
        ("e=f $retval", "f%return"),
        ("e=f%return $vars", "gone when it returns"),
        ("e=f $parms", "params"),
        ("e=f x=a x=b", "two arguments"),
        ("e=f " + " ".join(f"a{n}" for n in range(65)), "too many"),
    ],
)
def test_errors(text, message):
    with pytest.raises(UsageError, match=message):
        parse_probe(text)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ef01x=;:@%+$.[]->\\ u8", max_size=20))
def test_any_text_gives_a_probe_or_an_error(text):
    try:
        assert parse_probe("e=" + text).point.text
    except UsageError as error:
        assert error.what
