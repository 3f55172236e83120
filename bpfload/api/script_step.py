"""Makes up one hit of a handler, from values that are named as the handler names them."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from bpfload.api.simulated_script import SimulatedScript
from bpfload.errors import UsageError, suggest, within
from bpfload.lang import syntax
from bpfload.lang.syntax import Name, Node
from bpfload.objects.spec import ObjectSpec
from bpfload.planner import planner
from bpfload.planner.plan import Options
from bpfload.script.compiler.compilation import CompiledScript
from bpfload.script.compiler.natives import Native
from bpfload.script.compiler.scope import Known
from bpfload.script.maps import Series
from bpfload.target import Target
from bpfload.vm.launch import for_interpreter
from bpfload.vm.one_call import OneCall
from bpfload.vm.scene import OF_WORLD

_FORMS = "a parameter or a path from one, such as r.size; task.pid; now(); a global; or MAP[KEY]"


class HandlerCall:
    """`site` counts through the handler's sites. `call.steps` runs the code that it has there."""

    def __init__(
        self, spec: ObjectSpec, name: str, site: int, target: Target, options: Options,
        registers: Mapping[str, int], memory: Mapping[int, bytes],
    ) -> None:  # fmt: skip
        options = for_interpreter(options)
        spec = planner.compiled(spec, target, options)
        assert isinstance(spec.script, CompiledScript)
        places = [
            (variant, *pair)
            for variant in spec.variants.get(name, ())
            for pair in zip(variant.sites, spec.script.settings[variant.function], strict=True)
        ]
        if not 0 <= site < len(places):
            remedy = f"a number from 0 to {len(places) - 1}" if places else "a handler that has one"
            raise UsageError(f"{name} has no site {site}", remedy=remedy)
        variant, self.site, self._setting = places[site]
        self.sites = len(places)
        program = spec.programs[name]._replace(kind=variant.kind)
        spec = spec._replace(
            programs={**spec.programs, name: program},
            functions={**spec.functions, name: spec.functions[variant.function]},
        )
        setting, scene = self._setting, (registers, memory)
        self.call = OneCall(
            spec, name, self.site, target, setting.origin, setting.checker.check, *scene, options
        )
        self.script = SimulatedScript(self.call.launcher)

    def give(self, text: str, value: object) -> None:
        with within(f"--arg {text}"):
            try:
                node = ast.parse(text.replace("->", ".").strip(), mode="eval").body
            except (SyntaxError, ValueError, MemoryError, RecursionError):
                raise UsageError("cannot read that name", remedy=_FORMS) from None
            self._give(node, text, value)

    def _give(self, node: ast.expr, text: str, value: object) -> None:
        parameters, maps = self._setting.parameters, self.script.maps
        match node:
            case ast.Call(ast.Name("now"), []):
                self.call.give(text, Name("$time"), value)
            case ast.Attribute(ast.Name("task"), member) if "task" not in parameters:
                if f"${member}" not in OF_WORLD:
                    raise UsageError("it cannot be made up", remedy="pid, tid, uid, cpu or comm")
                self.call.give(text, Name(f"${member}"), value)
            case ast.Subscript(ast.Name(name), key) if name in maps and name not in parameters:
                if isinstance(maps[name], Series):
                    raise UsageError(f"a handler cannot read {name}, so it starts empty")
                maps[name][_literal(key)] = tuple(value) if isinstance(value, list) else value
            case ast.Name(name) if name not in parameters and name in self.script.variables:
                self.script.variables[name] = value
            case _:
                self.call.give(text, self._tree(node), value)

    def _tree(self, node: ast.expr) -> Node:
        parameters, checker = self._setting.parameters, self._setting.checker
        match node:
            case ast.Name(name):
                if name not in parameters:
                    remedy = suggest(name, parameters, _FORMS)
                    raise UsageError(f"the handler has no parameter {name}", remedy=remedy)
                if isinstance(tree := parameters[name], Known):
                    raise UsageError("the site decides it", remedy="--site N")
                return tree
            case ast.Attribute(base, member):
                whole = self._tree(base)
                return Native(checker, whole, checker.check(whole)).member(member).tree
            case ast.Subscript(base, ast.Constant(int(index))):
                return syntax.Index(self._tree(base), syntax.Number(index))
        raise UsageError("cannot read that name", remedy=_FORMS)


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        raise UsageError("the key must be a constant", remedy='7, "text" or (7, "text")') from None
