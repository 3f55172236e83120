"""Rust's values and results, judged by the values that the program knows."""

import platform
import warnings
from pathlib import Path

import pytest

import support
from tests.sites.helpers import expected, observe

SOURCE = Path(__file__).parent / "values.rs"
QUICK = ["rustc -Copt-level=0", "rustc -Copt-level=3"]
SLOW = [
    "rustc -Copt-level=1",
    "rustc -Copt-level=s",
    "rustc -Copt-level=3 -Clto -Ccodegen-units=1 -Cpanic=abort",
    "rustc -Copt-level=2 -Ccodegen-units=16 -Cforce-frame-pointers -Csymbol-mangling-version=v0",
    "debian -Copt-level=0",
    "debian -Copt-level=3",
]
# How many of the values of these definitions may be missing. None may ever be wrong.
MAY_LACK = {
    "make@values.rs%return $retval": 2,  # pairs of small numbers that may be packed into one
    "get_*@values.rs%return $retval": 2,
}
MAY_LACK_IF_OPTIMISED = {
    "many@values.rs%return a b c d e f g": 1,  # those on the stack have no location on entry
    "show value": 2,  # the compiler keeps no location
    "get_*@values.rs%return $retval": 9,  # the callers do not use them whole
}


def build(how):
    compiler, *flags = how.split()
    return support.compile_rust(SOURCE, *flags, compiler=compiler)


def is_part_of(seen, true):
    """Whether two values are the same, but for what is missing from the first."""
    if isinstance(seen, dict) and isinstance(true, dict):
        return [*seen] == [*true] and is_part_of([*seen.values()], [*true.values()])
    if isinstance(seen, list) and isinstance(true, list):
        return len(seen) == len(true) and all(map(is_part_of, seen, true))
    return seen is None or (seen == true and type(seen) is type(true))


def check(how):
    program = build(how)
    wanted, is_optimised = expected(program), "-Copt-level=0" not in how
    if how.startswith("debian"):  # it does not describe the pointer to a future
        unknown = "serve" if is_optimised else "serve::"
        wanted = {d: hits for d, hits in wanted.items() if not d.startswith(unknown)}
    assert sum(map(len, wanted.values())) > 130
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = observe(program, wanted, allow_missing=True)
    allowed = MAY_LACK | (MAY_LACK_IF_OPTIMISED if is_optimised else {})
    for definition, hits in wanted.items():
        pairs = zip(seen[definition], hits, strict=True)
        unequal = [(hit, true) for hit, true in pairs if hit != true]
        assert [pair for pair in unequal if not is_part_of(*pair)] == [], definition
        assert len(unequal) <= allowed.get(definition, 0), f"{definition}: {unequal}"


@pytest.mark.root
@pytest.mark.parametrize("how", [*QUICK, *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)])
def test_values_are_the_programs_own(how):
    check(how)


@pytest.mark.slow
@pytest.mark.guest("arm64")
@pytest.mark.parametrize("level", [0, 3])
def test_on_arm64(level):
    assert platform.machine() == "aarch64"
    check(f"debian -Copt-level={level}")


@pytest.mark.root
def test_text_keys_and_handlers(cli, tmp_path):
    program = build(QUICK[1])
    quietly = ["--", "sh", "-c", f"{program} > /dev/null"]
    returns = [f"{name}::make%return" for name in ("put", "moved", "nested", "some_text")]
    counted = cli("probe", "-x", program, *returns, "--by=$retval", *quietly).stdout
    assert sorted(line.split(None, 1)[1] for line in counted.splitlines()[1:]) == [
        '("a", (2))', "Move{x=1, y=-2}", 'Put("k", 2)', 'Some("é\\x00x")',
    ]  # fmt: skip
    (script := tmp_path / "script.py").write_text(f"""
from bpfload.script import on

@on("values::ask", binary={str(program)!r})
def ask(users, cmd, data):
    for user in users:
        if user.boss:
            print(user.name, user.boss.Some, user.tags[-1], len(data))
    if cmd == "Put":
        print(cmd.Put[0], cmd.Put[1] + 1)

@on("follow", binary={str(program)!r})
def follow(boxed, counted, shared, maybe):
    print(boxed.name, counted.id, shared[0], maybe.Some.name)

@on("serve::{{async_fn#0}}%return", binary={str(program)!r})
def poll(retval, id):
    if retval == "Ready":
        print(id, retval.Ready.Ok)
""")
    printed = cli("run", script, *quietly).stdout
    assert printed.splitlines() == ["ann 7 12 ann", "bob 7 bc 3", "key 3", "3 48"]


@pytest.mark.root
def test_a_negative_tag(tmp_path):
    """rustc 1.63 cannot give a number to a variant with fields."""
    (source := tmp_path / "tags.rs").write_text("""
        #![allow(dead_code)]
        #[repr(i16)] enum Level { Low(u8) = -3, High(u8) = 253 }
        fn show(_level: &Level) {}
        fn main() { show(&Level::Low(1)); show(&Level::High(2)); }""")
    wanted = {"tags::show _level": [[{"Low": 1}], [{"High": 2}]]}
    assert observe(support.compile_rust(source), wanted) == wanted


@pytest.mark.root
def test_a_method_is_not_its_wrapper_for_references(tmp_path):
    """`for` calls `next` through the standard library's `impl Iterator for &mut I`."""
    (source := tmp_path / "wrapped.rs").write_text("""
        struct Countdown { left: u32, _total: u32 }
        impl Iterator for Countdown {
            type Item = u32;
            fn next(&mut self) -> Option<u32> {
                self.left = self.left.checked_sub(1)?;
                Some(self.left)
            }
        }
        fn main() { for _ in &mut (Countdown { left: 2, _total: 2 }) {} }""")
    wanted = {"Countdown::next self.left": [[2], [1], [0]]}
    assert observe(support.compile_rust(source), wanted) == wanted
