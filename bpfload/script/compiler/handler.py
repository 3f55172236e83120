"""Lowers a whole handler, and gives it its start and its end."""

from __future__ import annotations

import ast
from typing import Literal, cast

from bpfload.asm.builder import R1, R6, R8, R9, Listing
from bpfload.asm.insn import Insn
from bpfload.asm.refs import MapRef
from bpfload.errors import ResolveError
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import codegen, flow, ir, kept
from bpfload.lang.ir import Const, HelperCall, Local, Statements, Value, binary
from bpfload.lang.model import Fetch, Site
from bpfload.lang.types import VOID
from bpfload.script.compiler import integers
from bpfload.script.compiler.calls import Calls
from bpfload.script.compiler.expressions import ONLY_NONE
from bpfload.script.compiler.map_code import with_counted_additions
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.scope import Known, Meaning
from bpfload.script.compiler.writer import RUN, ZERO, Datum
from bpfload.script.maps import Programs
from bpfload.script.shapes import NEVER, Lack, Maybe
from bpfload.tuples import NamedTuple

# What becomes of a handler's result: nothing; it says whether a hit is recorded; a test gets it.
Results = Literal["unused", "hits", "values"]
_RESULT, _NEXT = Local("the handler's result"), Local("the tail call to make")


class Instructions(NamedTuple):
    """A handler's code, as it is before `tidying`."""

    insns: tuple[Insn, ...]
    arities: flow.Arities
    site: Site  # with all that a call's entry must keep for the code


class _TailCall(NamedTuple):
    programs: Programs
    failure: ir.Statement


class HandlerCode(Calls):
    def lower(self, results: Results, max_loops: int) -> None:
        self._results, self.max_loops, self._tail_calls = results, max_loops, list[_TailCall]()
        activation, w = self.here, self.w
        w.at(w.line)
        self._test_condition()
        arguments = {}
        for parameter in activation.source.parameters:
            arguments[parameter.arg] = self._argument(parameter)
        self.stack.clear()
        activation.end = RUN
        self.inline(activation, arguments)
        self.stack.append(activation)

    @property
    def tail_targets(self) -> list[Programs]:
        return [each.programs for each in self._tail_calls]

    def instructions(self, may_sleep: bool) -> Instructions:
        setting, w = self.setting, self.w
        site, arch = setting.site, setting.target.arch
        body, values = _with_kept(site, tuple(w.statements), setting.string_size)
        body = with_counted_additions(body) if may_sleep else body
        is_tracepoint = bool(site.event and site.event.kind == "tracepoint")
        end: list[ir.Statement] = [*self._tail_call_code()]
        bound = {ir.CONTEXT: R6, _NEXT: R8} if end else {}
        if self._results == "hits":
            bound[_RESULT] = R9
            end.append(ir.Return(_RESULT, _RESULT.name))
        elif is_tracepoint:
            end.append(
                ir.Return(Const(1), "1, as 0 would hide a tracepoint's hit from other tracers")
            )
        else:
            end.append(ir.Return(ZERO, "nothing for perf to record"))
        a = Listing()
        for local, register in bound.items():
            why = "keep ctx, for the tail call" if local is ir.CONTEXT else f"{local} starts as 0"
            a.mov(register, R1 if local is ir.CONTEXT else 0, why=why)
        busy = w.counting("lost_event", "runs were skipped, as too many were under way on one CPU")
        run = (ir.Block(RUN, body),)
        arities: dict[int, int] = {}
        for code in (
            codegen.generate(run, arch, may_sleep=may_sleep, bound=bound, no_scratch=(busy,)),
            codegen.generate(end, arch, bound=bound),
        ):
            a.include(code.listing)
            arities |= code.arities
        return Instructions(tuple(a), arities, site._replace(kept=values, may_sleep=may_sleep))

    def give(self, meaning: Meaning, name: str) -> None:
        if len(self.stack) > 1:
            super().give(meaning, name)
            return
        try:
            if self._results == "hits":
                self.w.add(ir.Assign(_RESULT, self._is_hit(meaning, name)))
            elif self._results == "values" and meaning != Known(None):
                self.send_result(self.complete(meaning, name, ONLY_NONE))
        finally:
            self.leave(RUN)

    def end_in_tail_call(self, programs: Programs, index: Datum) -> None:
        """It is made last of all, as it does not come back to give up scratch memory."""
        w, (name, _) = self.w, self.inventory.programs[id(programs)]
        empty = f"{name} had no handler at that index"
        index = w.snapshot(index, "the index")
        for symbol, limit in (("<", 0), (">", 0xFFFF_FFFF)):
            w.end_if(integers.compared(w, symbol, index, integers.number(limit)), empty)
        self._tail_calls.append(_TailCall(programs, w.ending(empty)[0]))
        w.add(ir.Assign(_NEXT, binary("|", index.word, len(self._tail_calls) << 32)), ir.Leave(RUN))

    def _is_hit(self, meaning: Meaning, name: str) -> Value:
        datum = self.reached(self.datum(meaning, name, ONLY_NONE))
        returns = (n for n in ast.walk(self.here.source.node) if isinstance(n, ast.Return))
        if not any(node.value for node in returns):
            return Const(1)
        return binary("!=", self.truth(datum, name), 0)

    def _argument(self, parameter: ast.arg) -> Meaning:
        tree, checker = self.setting.parameters[parameter.arg], self.setting.checker
        try:
            return tree if isinstance(tree, Known) else Native(checker, tree, checker.check(tree))
        except ResolveError:  # another of the sites has it
            return Datum(Maybe(NEVER, frozenset([Lack.MISSING])), (Const(Lack.MISSING.value),))

    def _test_condition(self) -> None:
        if (condition := self.setting.site.condition) is None:
            return
        untested = self.w.ending(
            f"`if {condition.expression}` was neither true nor false", "untested"
        )
        if isinstance(condition.source, ir.Value):
            test = ir.If(condition.source, condition.expression, (), (ir.Leave(RUN),))
            self.w.add(ir.Try((test,), untested))
        else:
            self.w.add(*untested)

    def _tail_call_code(self) -> Statements:
        code = []
        for number, (programs, failure) in enumerate(self._tail_calls, 1):
            array = ir.MapAddress(MapRef(self.inventory.programs[id(programs)][0]))
            arguments = ir.CONTEXT, array, ir.extend(_NEXT, 32, False)
            call = HelperCall(
                Helper.tail_call, "the tail call, which returns only if it fails", arguments
            )
            code.append(
                ir.If(binary("==", binary(">>", _NEXT, 32), number), _NEXT.name, (call, failure))
            )
        return tuple(code)


def _with_kept(site: Site, body: Statements, text_size: int) -> tuple[Statements, kept.Kept]:
    """The site's own fetches have their places in the entry's record already, so those stay."""
    sources = ir.Words(site.kept, 0), ir.Computed(body, ZERO)
    fetches = tuple(Fetch("", "", VOID, source) for source in sources)
    bound = kept.bound(site._replace(fetches=fetches), text_size)
    return cast(ir.Computed, bound.fetches[1].source).statements, bound.kept
