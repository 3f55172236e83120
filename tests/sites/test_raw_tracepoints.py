"""Raw tracepoints in definitions. The plain tracepoint at the same place is the oracle."""

import pytest

from support import kernel
from tests.sites.hooks import hooks_program


@pytest.mark.root
def test_the_arguments_agree_with_the_fields(cli):
    program = hooks_program("gcc -O2 -static")
    result = cli(
        "probe", "--json", "raw=raw_tp:sys_exit ret", "plain=raw_syscalls:sys_exit ret",
        "raw_exec=raw_tp:sched_process_exec bprm->filename pid=arg0->pid old_pid",
        "plain_exec=sched:sched_process_exec filename pid old_pid", "--", program, "calls",
    )  # fmt: skip
    raw, plain, raw_exec, plain_exec = (
        [row["args"] for row in result.rows("hit") if row["probe"] == name]
        for name in ("raw", "plain", "raw_exec", "plain_exec")
    )
    assert raw == plain and {"ret": -2} in raw
    assert raw_exec == plain_exec and raw_exec[0]["filename"] == str(program)


@pytest.mark.root
def test_a_system_call_is_named_as_tracefs_names_it(cli):
    points = "raw_tp:sys_enter id:syscall", "syscalls:sys_enter_[ow][pr]*"
    rows = cli("probe", "--json", *points, "--", hooks_program("gcc -O2 -static"), "calls").rows()
    names = [row["args"]["id"] for row in rows if row.get("args")]
    theirs = [row["probe"].partition("sys_enter_")[2] for row in rows if row.get("args") == {}]
    assert [name for name in names if name[:2] in ("op", "wr")] == theirs == ["openat", "write"]


@pytest.mark.parametrize(
    "definition, complaint",
    [
        ("raw_tp:sched_swich", "try: sched_switch"),
        ("raw_tp:sched_wakeup pid", "cause: it has p"),
        ("raw_tp:sched_wakeup arg1", "has no arg1"),
        ("raw_tp:sched_wakeup %di", "a tracepoint saves no registers"),
        ("rawtracepoint:sched_wakeup", "try: raw_tp:sched_wakeup"),
    ],
)
def test_mistakes(cli, definition, complaint):
    result = cli("sites", "--btf", kernel("6.12").vmlinux, definition, status=1)
    assert complaint in result.stderr


@pytest.mark.root
@pytest.mark.parametrize(
    "words, shown, cut",
    [(["", "a b", ""], ["", "a b", ""], []), (["x" * 99], ["x" * 22], ["argv"])],
)
def test_a_programs_arguments_are_a_list(cli, words, shown, cut):
    size = "$task->mm->arg_end - $task->mm->arg_start"
    point = f"raw_tp:sched_process_exec argv=$task->mm->arg_start:strings[{size}]"
    result = cli("probe", "--json", "--string-size=32", point, "--", "/bin/true", *words)
    [row] = result.rows("hit")
    assert (row["args"]["argv"], row.get("truncated", [])) == (["/bin/true", *shown], cut)
