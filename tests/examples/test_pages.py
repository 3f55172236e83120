"""Every example in the manual runs, and prints what its page shows."""

import platform
import re

import pytest

from benchmarks.peers import bcc_environment
from support import require, unavailable
from tests.examples import pages


def named(chosen):
    return [
        pytest.param(page, id=str(page.relative_to(pages.CHECKOUT)), marks=marks_of(page))
        for page in chosen
    ]


def marks_of(page):
    return [pytest.mark.slow] if page.read_text().startswith(f"<!-- {pages.SLOW_MARK}") else []


@pytest.fixture
def follow(compile_native, tmp_path):
    def follow_page(page, in_guest):
        steps = pages.steps(pages.read(page))
        if platform.machine() != "x86_64":
            unavailable("the outputs shown are those of x86-64")
        pages.prepare(tmp_path, compile_native(pages.APP))
        for step in steps:
            if isinstance(step, pages.File):
                (tmp_path / step.name).write_text(step.text)
            elif step.in_guest == in_guest:
                require(root=step.needs_root)
                result = pages.run(step, tmp_path)
                said = f"{page.name}:{step.line}: {step.text}\nstatus {result.returncode}"
                assert pages.went_as_shown(step, result), f"{said}\n{result.stdout}"

    return follow_page


@pytest.mark.parametrize(
    "page", named(p for p in pages.PAGES if re.search("```|~~~", p.read_text()))
)
def test_on_the_host(page, follow, monkeypatch, tmp_path_factory):
    require("gcc", "clang")
    if page.name == "bcc.md":
        for name, value in bcc_environment(tmp_path_factory.mktemp("bcc")).items():
            monkeypatch.setenv(name, value)
    follow(page, in_guest=False)


@pytest.mark.guest("6.12")
@pytest.mark.parametrize(
    "page", named(p for p in pages.PAGES if f"<!-- {pages.GUEST_MARK} -->\n" in p.read_text())
)
def test_in_a_guest(page, follow):
    follow(page, in_guest=True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```\nbpfload run x.o\n```\n", "nothing runs"),
        ("```c\nint x;\n```\n", "nothing runs"),
        ("```console\nbpfload run x.o\n```\n", "nothing runs"),
        ("`x.c`:\n```c\nint x;\n```\n", "no later block"),
        ("- item\n  ```sh\n  false\n  ```\n", "indented"),
        ("<!-- skip -->\n```sh\nfalse\n```\n", "the marks are"),
        ("```sh\nsudo bpfload trace -a\n```\n", "in a guest"),
    ],
)
def test_no_block_goes_untested_in_silence(text, complaint):
    with pytest.raises(pages.PageError, match=complaint):
        pages.steps(text)


def test_the_readmes_picture_is_run_as_an_example():
    steps = pages.steps(pages.read(pages.CHECKOUT / "README.md"))
    [tree] = [step.output for step in steps if step.text.startswith("sudo bpfload calls")]
    assert 'handle(path="/upload") = 200\n' in tree


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("```console\n$ echo 12.5000 \\\n  a[7]\n   0.000 a[4242]\n```\n", True),
        ("```console\n$ echo 12.5000 b[7]\n   0.000 a[4242]\n```\n", False),
        ("```console\n$ echo '2  9.5us  GET'\n2 204ms GET\n```\n", True),
        ("```console\n$ echo '3  9.5us  GET'\n2 204ms GET\n```\n", False),
        ("```console\n$ echo '2  9500  GET'\n2 204ms GET\n```\n", False),
        ("```console\n$ echo '100.00% 100.00% 7 f'\n  92.86%  92.86%  26  f\n```\n", True),
        ("```console\n$ echo '100.00% 100.00% 7 g'\n  92.86%  92.86%  26  f\n```\n", False),
        ("```console\n$ echo more\n```\n", False),
        ("```console\n$ false\n```\n", False),
        ("```sh\nfalse | cat\ntrue\n```\n", False),
        ("```python\nprint(1)\n```\n```output\n1\n```\n", True),
        ("```python\nprint(2)\n```\n```output\n1\n```\n", False),
        ("```python\nundefined\n```\n", False),
    ],
)
def test_a_wrong_example_fails(text, passes, tmp_path):
    [command] = pages.steps(text)
    assert pages.went_as_shown(command, pages.run(command, tmp_path)) == passes
