"""Every kind of argument in every build, judged by the values that the program knows."""

import platform

import pytest

from tests.sites.helpers import BUILDS, build, expected, locations, observe, resolution

# Optimisers may drop these values, so they may be missing. None may be wrong, here or elsewhere.
MAY_BE_DROPPED = {
    "gcc": ("inlined", "split"),
    "clang": ("inlined", "unrolled", "through_pointer", "matrix.c", "locals"),
    "clang-19": ("inlined", "unrolled", "through_pointer", "matrix.c", "locals", "by_value"),
}
# clang does not mark the copies that unrolling makes: some are not found, or have no values.
MAY_BE_UNROLLED = ("unrolled", "matrix.c", "locals")
# Each compiler's level runs with one version of DWARF, and with the other among the slow tests.
SLOW = [f"{cc} -O{n} -gdwarf-{4 + n % 2}" for cc in ("gcc", "clang") for n in range(4)]


def judge(how):
    program, compiler = build("matrix.c", how), how.split()[0]
    wanted = expected(program)
    is_optimised, droppable = "-O0" not in how, MAY_BE_DROPPED[compiler]
    if "-gsplit-dwarf" in how:
        droppable += ("through_pointer",)  # gcc's implicit pointers lead nowhere there
    if platform.machine() == "aarch64" and compiler == "clang":
        droppable += ("stacked",)
    seen = observe(program, wanted, allow_missing=True)
    assert len(wanted) > 25
    for definition, hits in seen.items():
        if len(hits) < len(wanted[definition]) and compiler != "gcc":
            assert definition.startswith(MAY_BE_UNROLLED)
            warnings = resolution(program, definition, allow_missing=True).warnings
            assert any("seems unrolled" in warning for warning in warnings), definition
            remaining = iter(wanted[definition])
            assert hits and all(any(agrees(hit, w) for w in remaining) for hit in hits), definition
        elif is_optimised and definition.startswith(droppable):
            assert len(hits) == len(wanted[definition]), definition
            assert all(map(agrees, hits, wanted[definition])), (definition, hits)
        else:
            assert hits == wanted[definition], definition


def agrees(hit, wanted):
    return all(value in (None, right) for value, right in zip(hit, wanted, strict=True))


@pytest.mark.root
@pytest.mark.parametrize(
    "how", [pytest.param(how, marks=[pytest.mark.slow] if how in SLOW else []) for how in BUILDS]
)
def test_values_are_the_programs_own(how):
    judge(how)


@pytest.mark.root
@pytest.mark.parametrize(
    "flags",
    [
        "-gsplit-dwarf",
        "-gsplit-dwarf -gdwarf-4",
        "-fdebug-types-section",
        "-fdebug-types-section -gdwarf-4",
        "-gdwarf64",
    ],
)
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_other_forms_of_dwarf(compiler, flags):
    judge(f"{compiler} -O2 {flags}")


@pytest.mark.root
def test_frames_come_from_debug_frame_too():
    judge("gcc -O2 -fno-asynchronous-unwind-tables")


@pytest.mark.root
def test_a_value_on_entry_without_views():
    program = build("matrix.c", "gcc -O2 -gno-variable-location-views")
    assert observe(program, ["changed_at_once n"]) == {"changed_at_once n": [[7], [8]]}
    assert "seems unrolled" in resolution(program, "unrolled").warnings[0]


def test_a_large_struct_on_arm64_is_where_its_caller_put_it():
    program = build("matrix.c", machine="aarch64")
    assert locations(program, "by_value b.last") == [["*(u64 *)(%x3 + 32)"]]


@pytest.mark.guest("arm64")
@pytest.mark.parametrize("how", ["gcc -O0", "gcc -O2", "clang -O0", "clang -O2"])
def test_on_arm64(how):
    judge(how)


@pytest.mark.guest("6.1")
def test_the_oldest_verifier_accepts_every_fetch():
    judge("gcc -O1")


@pytest.mark.parametrize("how", ["gcc -O0", "gcc -O2", "clang -O0", "clang -O2"])
def test_arm64_builds_have_every_value(how):
    program = build("matrix.c", how, machine="aarch64")
    for definition in expected(build("matrix.c", how)):
        droppable = MAY_BE_DROPPED[how.split()[0]] + ("stacked",) * ("clang" in how)
        if "-O0" in how or not definition.startswith(droppable):
            for site in resolution(program, definition).sites:
                assert all(fetch.location for fetch in site.fetches), definition
