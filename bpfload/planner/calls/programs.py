"""Compiles the programs that follow calls, and the code in front of the user's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from bpfload.asm.insn import calls_helper
from bpfload.errors import UnsupportedError, within
from bpfload.formats.abi.bpf import ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.codegen import Code, generate
from bpfload.lang.kept import Kept
from bpfload.lang.nodes import walk
from bpfload.objects.spec import BPF_F_SLEEPABLE, SectionKind
from bpfload.planner import fexit, sleeping
from bpfload.planner.calls.answers import HELPERS, answered
from bpfload.planner.calls.code import Shape
from bpfload.planner.calls.entry_code import EntryCode
from bpfload.planner.calls.exit_code import Answers, ExitCode
from bpfload.planner.calls.tables import Pairing
from bpfload.planner.drafts import Draft, DraftPlan, own_draft
from bpfload.planner.points import Located, in_user_code
from bpfload.planner.scratch import scratch_for
from bpfload.planner.trampolines import Trampolines

_OURS = SectionKind(ProgType.KPROBE)


class CallPrograms:
    def __init__(self, plan: DraftPlan, shape: Shape) -> None:
        self._plan, self._shape, self._trampolines = plan, shape, Trampolines(plan.target)
        self._entry_code = EntryCode(shape)

    def entry(self, pairing: Pairing, values: Kept, points: list[Located]) -> list[Draft]:
        """The program at the entries of the functions that keep the same values, or none."""
        plan, reading = self._plan, ir.Load | ir.Copy | ir.CString
        reads = any(isinstance(part, reading) for part in walk(values))
        sleeps = reads and in_user_code(points) and plan.options.may_sleep
        statements = self._entry_code.entry(pairing, values)
        draft = self._own("enter", statements, points, sleeps and sleeping.can_sleep(plan.target))
        fentries = {point for point, _ in points if pairing is Pairing.TRAMPOLINE}
        return fexit.divided(draft, fentries, plan, self._trampolines)

    def jump(self, points: list[Located]) -> Draft:
        return self._own("jump", self._entry_code.jump(), points, may_sleep=False)

    def mark(self, points: list[Located]) -> Draft:
        return self._own("mark", self._entry_code.mark(), points, may_sleep=False)

    def _own(self, job: str, body: ir.Statements, points: list[Located], may_sleep: bool) -> Draft:
        code = generate(body, self._shape.arch, part="calls", may_sleep=may_sleep)
        kind = _OURS._replace(flags=BPF_F_SLEEPABLE if may_sleep else 0)
        function = code.listing.function(f"bpfload_{job}")
        self._plan.add_maps(*scratch_for([function]).values())
        return own_draft(function, "following calls", kind, points)

    def behind(
        self,
        draft: Draft,
        write: Callable[[ExitCode, Answers], ir.Statements],
        asked: Collection[str],
        reads: Mapping[int, str] = {},
    ) -> Draft:
        """Put a method of ExitCode in front of a user's program. `answered` tells of the rest."""
        code = ExitCode(self._shape)

        def front(answers: Answers) -> Code:
            return generate(write(code, answers), self._shape.arch, part="calls")

        with within(f"section {draft.program.section!r}"):
            self._check_tail_calls(draft, [HELPERS[name] for name in asked])
            entry = answered(draft.functions, front, asked, reads, self._shape.record_size)
        return draft._replace(functions=(entry, *draft.functions[1:]))

    def _check_tail_calls(self, draft: Draft, helpers: Sequence[int]) -> None:
        """The next program has a stack of its own, and would learn of our probe instead."""
        own = {function.name for function in draft.functions}
        others = [f for name, f in self._plan.spec.functions.items() if name not in own]
        if calls_helper(draft.functions, Helper.tail_call) and calls_helper(others, *helpers):
            raise UnsupportedError(
                f"cannot tell the programs that {draft.program.name} tail-calls where they run",
                "bpfload follows this function's calls itself, and answers only the first program",
                "bpf_get_func_ip and bpf_get_attach_cookie in the first program only",
            )
