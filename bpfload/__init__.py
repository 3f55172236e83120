"""Load BPF objects and manage their probes. docs/reference/python.md is the manual."""

from __future__ import annotations

from bpfload._version import VERSION as __version__

TYPE_CHECKING = False  # importing typing would cost more than all of this
if TYPE_CHECKING:
    from bpfload.api import load as load
    from bpfload.api import plan as plan
    from bpfload.api import read as read
    from bpfload.api.check import check as check
    from bpfload.api.explain import explain_programs as explain_programs
    from bpfload.api.run import Runner as Runner
    from bpfload.api.step import Execution as Execution
    from bpfload.api.stubs.module import stubs_of as stubs_of
    from bpfload.errors import BpfError as BpfError
    from bpfload.errors import BpfWarning as BpfWarning
    from bpfload.errors import FormatError as FormatError
    from bpfload.errors import FunctionNotFound as FunctionNotFound
    from bpfload.errors import KernelError as KernelError
    from bpfload.errors import RelocationError as RelocationError
    from bpfload.errors import ResolveError as ResolveError
    from bpfload.errors import UnsupportedError as UnsupportedError
    from bpfload.errors import UsageError as UsageError
    from bpfload.errors import VerifierError as VerifierError
    from bpfload.kernel.ending import Ending as Ending
    from bpfload.kernel.events.reader import Reader as Reader
    from bpfload.kernel.host.checkup import checks as checks
    from bpfload.kernel.runtime.maps import Map as Map
    from bpfload.kernel.runtime.nested import open_map as open_map
    from bpfload.kernel.session import Session as Session
    from bpfload.kernel.tracee import Tracee as Tracee
    from bpfload.lang.values import Record as Record
    from bpfload.objects.conversion import assemble as assemble
    from bpfload.objects.conversion import disassemble as disassemble
    from bpfload.objects.linking.linker import link as link
    from bpfload.objects.spec import ObjectSpec as ObjectSpec
    from bpfload.perfdata.reader import PerfData as PerfData
    from bpfload.planner.plan import Plan as Plan
    from bpfload.query.calls.tracer import CallTracer as CallTracer
    from bpfload.query.calls.tracer import calls as calls
    from bpfload.query.calls.tree import TracedCall as TracedCall
    from bpfload.query.explain import explain_probe as explain_probe
    from bpfload.query.probe import probe as probe
    from bpfload.query.sites import find_lines as find_lines
    from bpfload.query.sites import find_points as find_points
    from bpfload.query.sites import find_sites as find_sites
    from bpfload.query.step import ProbeExecution as ProbeExecution
    from bpfload.query.watch import Query as Query
    from bpfload.record.profile import Profile as Profile
    from bpfload.record.recorder import Recorder as Recorder
    from bpfload.record.report import Report as Report
    from bpfload.target import Target as Target
    from bpfload.tools import find_tool as find_tool
    from bpfload.tools import find_tools as find_tools
    from bpfload.trace.tracer import Tracer as Tracer

# Each name's module is imported on first use.
_EXPORTS = {
    "probe": "query.probe",
    "Query": "query.watch",
    "calls": "query.calls.tracer",
    "CallTracer": "query.calls.tracer",
    "TracedCall": "query.calls.tree",
    "Recorder": "record.recorder",
    "Report": "record.report",
    "Runner": "api.run",
    "check": "api.check",
    "find_sites": "query.sites",
    "find_points": "query.sites",
    "find_lines": "query.sites",
    "explain_programs": "api.explain",
    "explain_probe": "query.explain",
    "Execution": "api.step",
    "ProbeExecution": "query.step",
    "assemble": "objects.conversion",
    "disassemble": "objects.conversion",
    "link": "objects.linking.linker",
    "stubs_of": "api.stubs.module",
    "checks": "kernel.host.checkup",
    "Tracee": "kernel.tracee",
    "Ending": "kernel.ending",
    "FunctionNotFound": "errors",
    "load": "api",
    "plan": "api",
    "read": "api",
    "BpfError": "errors",
    "BpfWarning": "errors",
    "FormatError": "errors",
    "KernelError": "errors",
    "RelocationError": "errors",
    "ResolveError": "errors",
    "UnsupportedError": "errors",
    "UsageError": "errors",
    "VerifierError": "errors",
    "ObjectSpec": "objects.spec",
    "Plan": "planner.plan",
    "PerfData": "perfdata.reader",
    "Profile": "record.profile",
    "Map": "kernel.runtime.maps",
    "open_map": "kernel.runtime.nested",
    "Reader": "kernel.events.reader",
    "Record": "lang.values",
    "Session": "kernel.session",
    "Target": "target",
    "find_tool": "tools",
    "find_tools": "tools",
    "Tracer": "trace.tracer",
}
__all__ = ["__version__"]
__all__ += _EXPORTS


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'bpfload' has no attribute {name!r}")
    return getattr(__import__(f"bpfload.{_EXPORTS[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
