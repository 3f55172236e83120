"""One made-up hit of a site. The interpreter has one call, and so need not pair its return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from bpfload.asm.builder import R0, Listing, expanded
from bpfload.asm.insn import Insn
from bpfload.asm.refs import MapValueRef
from bpfload.errors import UsageError, within
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.bpf import MapType
from bpfload.lang import codec, codegen, ir, kept
from bpfload.lang.access import Object
from bpfload.lang.model import Site
from bpfload.lang.nodes import walk
from bpfload.lang.syntax import Call, Node
from bpfload.objects.spec import MapSpec, ObjectSpec
from bpfload.planner.plan import Options
from bpfload.planner.program import prepend
from bpfload.planner.scratch import scratch_for
from bpfload.target import Target
from bpfload.vm.launch import Launcher
from bpfload.vm.machine import Executed
from bpfload.vm.scene import OF_WORLD, Scene, unformatted

ENTRY = "call entry"  # names the program there and its record. No function has such a name
_RECORD = MapValueRef(ENTRY)
_Given = tuple[str, Object, object]  # an expression as it was written, its object and its value


class OneCall:
    """`find` gives an expression's object at the site, and those count from address `origin`."""

    def __init__(
        self, spec: ObjectSpec, name: str, site: Site, target: Target, origin: int,
        find: Callable[[Node], Object], registers: Mapping[str, int], memory: Mapping[int, bytes],
        options: Options | None = None,
    ) -> None:  # fmt: skip
        fitted = _for_one_call(spec, name, site, target.arch)
        self.launcher = Launcher(fitted, target, options or Options())
        for address, data in memory.items():
            self.launcher.put(data, address)
        self._name, self._has_entry, self._find = name, bool(site.kept), find
        self._has_exit = kept.EXIT in site.kept
        self._scene = Scene(self.launcher, site, origin, registers)
        self._at_hit, self._at_entry = list[_Given](), list[_Given]()

    def give(self, text: str, tree: Node, shown: object) -> None:
        """Note the value that an expression is to have."""
        tree, value = unformatted(tree, shown)
        if str(tree) in OF_WORLD:
            self._scene.set_world(str(tree), value)
            return
        if str(tree) == "$site":
            self._leave_by(self._find(tree), value)
            return
        is_early = any(isinstance(part, Call) and part.function == "entry" for part in walk(tree))
        (self._at_entry if is_early else self._at_hit).append((text, self._find(tree), value))

    def start(self, limit: int) -> Iterator[Executed]:
        # Memory is the same at both ends of a call, unless it is given for each.
        self._begin(ENTRY if self._has_entry else self._name, [*self._at_hit, *self._at_entry])
        return self._steps(limit)

    def _leave_by(self, exit_: Object, value: object) -> None:
        """Do what the probe on the way to a `return` statement would."""
        if not self._has_exit:
            raise UsageError("nothing reads it here")
        record = bytes(kept.EXIT_OFFSET) + codec.encode_as(exit_.type, value)
        records = self.launcher.machine.maps[ENTRY]
        records.update(bytes(4), record.ljust(records.spec.value_size, b"\0"))

    def _begin(self, name: str, given: Sequence[_Given]) -> None:
        for text, found, value in given:
            with within(f"--arg {text}"):
                self._scene.give(found, value)
        self.launcher.start(self.launcher.bare(name), self._scene.begin(at_entry=name == ENTRY))

    def _steps(self, limit: int) -> Iterator[Executed]:
        """The return is made ready before the entry's last step is given, so the run goes on."""
        machine, must_return = self.launcher.machine, self._has_entry
        for step in machine.steps(limit):
            if not machine.frames:
                self.launcher.finish()
            if not machine.frames and must_return:
                must_return = False
                self._begin(self._name, self._at_hit)
            yield step


def _for_one_call(spec: ObjectSpec, name: str, site: Site, arch: Arch) -> ObjectSpec:
    """Keep that program and tail calls' targets. Add one for the entry, if the return needs it."""
    program, function = spec.programs[name], expanded(spec.functions[name], _finding_record)
    programs = {n: each for n, each in spec.programs.items() if each.kind.tail_call_only}
    functions = {n: spec.functions[n] for n in programs}
    programs[name], functions[name] = program, function
    if not site.kept:
        return spec._replace(programs=programs, functions=functions)

    def compiled(*statements: ir.Statement) -> Listing:
        return codegen.generate(statements, arch, part="calls", may_sleep=site.may_sleep).listing

    record, done = ir.MapAddress(_RECORD), ir.Return(ir.Const(0), "nothing for perf to record")
    entry = compiled(*kept.writing(site.kept, record), done).function(ENTRY)
    if kept.CLOCK in site.kept:
        hand_over = ir.Pass((ir.CONTEXT,), ("ctx, for the program",))
        function = prepend(function, compiled(kept.stopping_clock(record), hand_over))
    records = MapSpec(ENTRY, MapType.ARRAY, 4, kept.record_size(site.kept), 1)
    return spec._replace(
        programs={ENTRY: program._replace(name=ENTRY), **programs},
        functions={ENTRY: entry, **functions, name: function},
        maps={**spec.maps, **scratch_for([entry]), ENTRY: records},
    )


def _finding_record(_: int, insn: Insn) -> Listing | None:
    if insn.helper != kept.RECORD.helper:
        return None
    a = Listing(insn.part)
    a.load_wide(R0, _RECORD, why=kept.RECORD.name)
    return a
