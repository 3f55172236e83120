"""The verifier takes whatever bpfload accepts: random expressions, and the largest ones."""

import random
import warnings

import pytest

import bpfload
from bpfload.errors import ResolveError, UsageError

pytestmark = pytest.mark.root

PROGRAM = r"""
#include <netinet/in.h>
struct item { int id; char name[12]; char *path; unsigned char bits:3; long counts[4];
              struct sockaddr *to; struct in6_addr from; struct item *next; };
__attribute__((noipa)) long f(struct item *p, int i, unsigned long u, char *s) { return 0; }
int main(void) {}
"""
NUMBERS = [
    "i", "u", "p->id", "p->bits", "p->next->id", "$pid", "$time", "$task->tgid", "3", "0", "-1",
    "0x7fffffffffff", "sizeof(*p)", "+8(p):s16", "p->to:port", "s[2]",
]  # fmt: skip
OPERATORS = ["+", "-", "*", "/", "%", "<<", ">>", "&", "|", "^", "<", ">=", "==", "&&", "||"]
LITERALS = ['"a"', '""', '"/a/rather/long/path"']
PATTERNS = ['"a*"', '"*b?"', '"*a*b*"']


def number(draw, depth):
    def inner():
        return number(draw, depth - 1)

    forms = [
        lambda: f"({inner()} {draw.choice(OPERATORS)} {inner()})",
        lambda: f"({inner()} {draw.choice(OPERATORS)} {inner()})",
        lambda: f"({inner()} ? {inner()} : {inner()})",
        lambda: f"(({draw.choice(['u8', 'short', 'long', 'bool'])})({inner()}))",
        lambda: f"p->counts[{inner()} + i]",
        lambda: f"({text(draw, depth - 1)} == {draw.choice(LITERALS)})",
        lambda: f"({text(draw, depth - 1)} ~ {draw.choice(PATTERNS)})",
        lambda: f'(({draw.choice(["p->to", "p->from", "p->id"])}:ip) == "10.0.0.0/8")',
        lambda: f"(({inner()}:errno) == ENOENT)",
    ]
    return draw.choice(forms)() if depth > 0 else f"({draw.choice(NUMBERS)})"


def text(draw, depth):
    plain = draw.choice(["s", "p->name", "p->path", "p->next->name"])
    return draw.choice(
        [
            f"({plain}:string)",
            f"({plain}:{draw.choice(['string', 'bytes'])}[{number(draw, depth)} + i])",
            f'({number(draw, depth)} ? {plain} : "none")',
            "$comm",
        ]
    )


def value(draw):
    others = ["p->to", "(*p->to)", "p->to:sockaddr[i]", "p->to:ip", "p->from", "u:symbol"]
    return draw.choice([number(draw, 3), text(draw, 2), text(draw, 2), draw.choice(others)])


def is_loaded(program, definition, **options):
    """A refusal of bpfload's own is fine. One of the kernel's is raised."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", bpfload.BpfWarning)
            bpfload.probe(definition, binary=program, **options).close()
    except (UsageError, ResolveError):
        return False
    return True


@pytest.fixture(scope="module")
def program(compile_native):
    return compile_native(PROGRAM)


def random_queries(program, seeds):
    loaded = 0
    for draw in map(random.Random, seeds):
        values, test = [value(draw) for _ in range(3)], number(draw, 3)
        arguments = " ".join(f"v{n}={each}" for n, each in enumerate(values))
        kept = " ".join(f"v{n}=entry({each})" for n, each in enumerate(values))
        loaded += is_loaded(program, f"f {arguments} if {test}")
        loaded += is_loaded(program, f"f%return {kept} if {test}")
        loaded += is_loaded(program, "f", by=values, stats=test)
    assert loaded > 2 * len(seeds)


def test_random_expressions(program):
    random_queries(program, range(4))


@pytest.mark.slow
@pytest.mark.also_guest("6.1")
def test_many_random_expressions(program):
    random_queries(program, range(4, 44))


@pytest.mark.slow
@pytest.mark.also_guest("6.1")
@pytest.mark.parametrize(
    "argument",
    [
        "s:string[i+N]",
        "p[N].name:string",
        "p[N].to",
        "p[N].to:ip",
        "(p[N].id/i)",
        '(i>N?s:"none")',
        "(p[N].id&&p[N].bits||u>N)",
        '(p[N].path~"*a*b")',
        '(s:bytes[i+N]~"*a*b")',
    ],
)
def test_the_most_arguments(program, argument):
    arguments = [argument.replace("N", str(n)) for n in range(64)]
    assert is_loaded(program, "f " + " ".join(arguments[:4]))
    is_loaded(program, "f " + " ".join(arguments[:24]))
    is_loaded(program, "f " + " ".join(arguments))
    is_loaded(program, "f", by=arguments[:16])
    for count in (4, 12):
        tests = (f"!(({each}) == {0 if '~' in each else repr('ab')})" for each in arguments[:count])
        is_loaded(program, "f", where=list(tests))
