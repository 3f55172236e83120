"""Lists what the manual promises to Python programs, one fact to a line."""

import dis
import importlib
import inspect
from contextlib import suppress

MODULES = ("bpfload", "bpfload.script", "bpfload.asm", "bpfload.testing", "bpfload.bcc")
# Public names in modules that are otherwise internal.
ALSO = {
    "bpfload.trace.events": "Syscall Signal Exit Lost",
    "bpfload.perfdata.samples": "Sample",
    "bpfload.perfdata.records": "Mmap Comm Task Lost Ksymbol BpfEvent Other",
}
# Of these, only the members that the manual describes are promised.
PARTLY_PUBLIC = {
    "ObjectSpec": "path programs maps variables license byte_order",
    "Plan": "spec programs attachments maps warnings assumptions",
    "Target": "",
    "PerfData": "in_file_order close events build_ids machine __init__ __iter__ __enter__",
    "Profile": "totals arguments truncated gaps __init__ __iter__",
    "Query": "spawn follow attach stop close survivors outlast_descendants gaps batches counts"
    " lost untested has_enough read wait intervals to_pandas __iter__ __aiter__ __enter__"
    " __aenter__",
    "Execution": "result __init__ __iter__",
    "ProbeExecution": "hit counts lost untested __init__ __iter__",
    "World": "pid tid uid gid comm cpu time_ns cgroup_id task stack cookie function __init__",
    "Insn": "opcode dst src offset imm why",
}
# What `vars` cannot show of the others, as only instances have it.
ATTRIBUTES = {
    "BpfError": "what cause remedy",
    "KernelError": "errno",
    "VerifierError": "log",
    "FunctionNotFound": "name binary",
    "Report": "profile",
    "Tracer": "carriers",
    "Runner": "session readers stacks",
    "Session": "maps variables programs sites",
    "Map": "name spec",
    "Sandbox": "maps variables printed world",
}
# Users get instances of these, and never name the class. So one may move, and its row with it.
RETURNED = {
    "process": ("kernel.runtime.process.Process", "pid wait poll send_signal fileno"),
    "command": ("kernel.runtime.process.Command", "pid wait poll send_signal fileno release"),
    "program": ("kernel.runtime.programs.Program", "fd id tag pin test_run"),
    "test_run": ("kernel.runtime.programs.RunResult", "value data context duration_ns"),
    "loaded_site": (
        "kernel.attach.sites.LoadedSite",
        "point program program_fd link_fd site error",
    ),
    "site": ("lang.model.Site", "function file line address fetches may_be_short may_be_over"),
    "found_site": ("query.sites.FoundSite", "site return_probe entry_probe assumptions"),
    "point": ("sites.catalogue.Offer", "hook point args returns variadic"),
    "function_lines": ("sites.survey.FunctionLines", "function file declared lines"),
    "hit": (
        "query.hits.Hit",
        "kind probe pid tid time_ns comm function address args values truncated stack"
        " stack_complete may_be_short may_be_over",
    ),
    "count": (
        "query.counts.Count",
        "kind key count sum min max mean p50 p90 p99 percentile buckets missing histogram truncated"
        " stack stack_complete may_be_short may_be_over",
    ),
    "interval": ("query.totals.Interval", "time_ns duration_ns counts"),
    "verdict": ("api.check.CheckResult", "name section tag error skipped"),
    "check": ("kernel.host.checkup.Check", "name ok detail needed_for remedy"),
    "step": ("vm.machine.Executed", "program pc insn registers writes"),
    "fetch": ("lang.model.Fetch", "name location"),
    "queue": ("kernel.runtime.maps.QueueMap", "push pop peek drain"),
    "bloom_filter": ("kernel.runtime.maps.BloomFilter", "add __contains__"),
    "arena": ("kernel.runtime.arena.Arena", "read write address size"),
    "user_ring": ("kernel.runtime.user_ring.UserRing", "send"),
    "variables": ("kernel.runtime.variables.Variables", "address"),
    "map_of_maps": ("kernel.runtime.nested.MapOfMaps", "create"),
    "enumerator": ("lang.values.Enumerator", "name"),
    "summary": (
        "trace.summary.Summary",
        "name pid tid comm calls errors timed total_ns min_ns max_ns stddev_ns",
    ),
    "observation": ("record.profile.Observation", "sample comm stack reason waker"),
    "tool": ("tools.ReadyTool", "name path summary help source options"),
    "waker": ("record.profile.Waker", "pid tid comm"),
    "stack": ("record.profile.ProfileStack", "event comm functions reason waker"),
    "total": ("record.profile.Total", "samples period"),
    "frame": ("stacks.symbolizer.Frame", "symbol dso address inlined"),
}
# The manual gives these options to spawn() and hold(), which pass them on.
COMMAND_OPTIONS = ("user", "env", "cwd", "stdin", "stdout", "stderr")
CONSTRUCTED = (
    "Tracer",
    "Runner",
    "Recorder",
    "Report",
    "Ending",
    "Sandbox",
    "Listing",
    "Label",
    "Hash",
    "Counter",
    "Histogram",
    "Stats",
    "Programs",
)
PROTOCOLS = (
    "__iter__", "__aiter__", "__enter__", "__len__", "__getitem__", "__setitem__", "__delitem__",
    "__bytes__",
)  # fmt: skip


def python_surface():
    exported = {name: importlib.import_module(name).__all__ for name in MODULES}
    for name, keys in (exported | {name: keys.split() for name, keys in ALSO.items()}).items():
        for key in keys:
            with suppress(AttributeError):
                yield from _facts(f"{name}.{key}", getattr(importlib.import_module(name), key))
    # Modules that `bpfload stubs` has written name these.
    yield from (f"bpfload.typed.{key}" for key in importlib.import_module("bpfload.typed").__all__)
    for name, (path, keys) in RETURNED.items():
        yield from _members(f"<{name}>", _find(path), keys.split())
    taken = inspect.signature(_find(RETURNED["command"][0])).parameters
    yield from (f"<command>({option})" for option in COMMAND_OPTIONS if option in taken)


def _find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"bpfload.{module}"), name)


def _facts(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    elif inspect.isclass(value) and value.__name__ in PARTLY_PUBLIC:
        yield from _members(name, value, PARTLY_PUBLIC[value.__name__].split())
    elif inspect.isclass(value) and value.__name__ != "Helper":
        yield from _class(name, value)


def _class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("bpfload")]
    keys = [key for base in ours for key in vars(base) if key[0] != "_" or key in PROTOCOLS]
    keys += ATTRIBUTES.get(cls.__name__, "").split() + ["__init__"] * (cls.__name__ in CONSTRUCTED)
    yield from _members(name, cls, keys)
    yield from (f"{name}.{key} #{place}" for place, key in enumerate(getattr(cls, "_fields", ())))
    for base in cls.__mro__[1:-1]:
        if issubclass(base, Exception) or base.__name__.endswith("Mapping"):
            yield f"{name} is a {base.__name__}"


def _members(name, cls, keys):
    for key in keys:
        if hasattr(cls, key):
            yield from _facts(f"{name}.{key}", inspect.getattr_static(cls, key))
        else:
            assert key in _instance_attributes(cls), f"a promise to users is broken: {name}.{key}"
            yield f"{name}.{key}"


def _instance_attributes(cls):
    for base in cls.__mro__:
        yield from inspect.get_annotations(base)
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(method)
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def _parameters(name, function):
    if name.endswith(PROTOCOLS):
        return
    for place, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        position = "" if parameter.kind >= parameter.KEYWORD_ONLY else f" #{place}"
        optional = "" if parameter.default is parameter.empty else " optional"
        if key != "self":
            yield f"{name}({key}){position}{optional}"
        if isinstance(parameter.default, int | float | str | None):
            yield f"{name}({key}) = {parameter.default!r}"
