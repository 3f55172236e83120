"""Whose hits a handler sees, what it knows of tasks, and what plain functions can emit."""

import os
import subprocess
import textwrap

import pytest

import bpfload
from bpfload.script import at_end, at_event, emit, is_system_wide, is_traced, on, pid_of, task


def script(tmp_path, text):
    (path := tmp_path / "x.py").write_text("from bpfload.script import *\n" + textwrap.dedent(text))
    return path


def events_of(handlers, command, **options):
    with bpfload.load(handlers, **options) as session:
        process = session.spawn(command)
        return process.pid, [dict(event) for event in session.events()]


@pytest.mark.root
def test_the_task_is_a_key_and_another_tasks_pid_can_be_had():
    @on("raw_tp:sched_process_fork")
    def fork(parent, child):
        emit(is_parent=task == parent, pid=pid_of(parent), child=pid_of(child))

    @on("raw_tp:sched_process_exit")
    def end():
        emit(ended=task.pid)

    pid, (forked, first, _) = events_of([fork, end], ["sh", "-c", "/bin/true; :"])
    assert forked == {"is_parent": True, "pid": pid, "child": first["ended"]}


@pytest.mark.root
def test_a_parameter_has_its_default_only_where_the_site_lacks_it():
    @on("syscalls:sys_enter_umask", "syscalls:sys_enter_exit_group")
    def call(mask=-1, error_code=None, nowhere="none"):
        emit(mask=mask, code=error_code, nowhere=nowhere)

    _, events = events_of(call, ["sh", "-c", "umask 27; exit 3"])
    assert events[-2:] == [
        {"mask": 0o27, "code": None, "nowhere": "none"},
        {"mask": -1, "code": 3, "nowhere": "none"},
    ]


@pytest.mark.root
def test_what_plain_functions_emit_reaches_the_reader():
    @on("syscalls:sys_enter_exit_group")
    def leave(error_code):
        emit(code=error_code)

    @at_event
    def explain(event):
        emit(**event, meaning=os.strerror(event.code))

    @at_end
    def last():
        emit(done=[1, 2])

    with bpfload.load([leave, explain, last]) as session:
        session.spawn(["sh", "-c", "exit 2"])
        session.wait()
        session.finish()
        assert list(session.events()) == [{"code": 2, "meaning": os.strerror(2)}, {"done": [1, 2]}]
    with pytest.raises(bpfload.UsageError, match="only in the kernel"):
        emit(code=1)


@pytest.mark.guest("6.12")
@pytest.mark.parametrize("scope", ["process", "cgroup"])
def test_a_handler_for_any_task_can_tell_the_traced_ones(scope, tmp_path):
    @on("raw_tp:sched_process_exec", any_task=True)
    def start(bprm):
        emit(path=bprm.filename, is_traced=is_traced(), all=is_system_wide())

    os.mkdir(group := f"/sys/fs/cgroup/{tmp_path.name}")
    enter = f"echo $$ > {group}/cgroup.procs; exec /bin/true"
    try:
        with bpfload.load(start, cgroup=group if scope == "cgroup" else None) as session:
            session.spawn(["/bin/sh", "-c", enter]).wait()
            subprocess.run("/bin/false")
            session.finish()
            events = [tuple(event.values()) for event in session.events()]
    finally:
        os.rmdir(group)
    assert events[-2:] == [("/bin/true", True, False), ("/bin/false", False, False)]


def test_a_script_that_cannot_follow_a_target_says_so(tmp_path):
    path = script(tmp_path, '@on("raw_tp:sched_switch", any_task=True)\ndef f(): emit(a=1)')
    assert "the whole machine" in bpfload.plan(path).warnings[0]
    assert not bpfload.plan(path, system_wide=True).warnings


@pytest.mark.parametrize(
    "text, complaint",
    [
        ('@on("vfs_read%return", any_task=True)\ndef f(): pass', "cannot run in any task"),
        ('@on("profile:9hz", any_task=True)\ndef f(): pass', "cannot run in any task"),
        ('@on("raw_tp:sys_enter")\ndef f(regs): emit(a=pid_of(regs))', "no pointer to a task"),
    ],
)
def test_mistakes(tmp_path, text, complaint):
    with pytest.raises(bpfload.UsageError, match=complaint) as caught:
        bpfload.plan(script(tmp_path, text))
    assert "x.py:" in str(caught.value)


def test_a_function_that_both_the_kernel_and_the_program_have(tmp_path, compile_native):
    program = compile_native("void ksys_write(void) {} int main(void) { ksys_write(); }", "-O0")
    path = script(tmp_path, '@on("ksys_write")\ndef f(): emit(a=1)')
    with pytest.warns(bpfload.BpfWarning, match="ksys_write in the kernel, and not in"):
        bpfload.plan(path, command=[program])
