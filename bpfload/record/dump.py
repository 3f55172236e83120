"""`report -D`: a line for each record, in file order, worded as perf words it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from bpfload import text
from bpfload.perfdata import records as r
from bpfload.perfdata.reader import PerfData, Record
from bpfload.perfdata.samples import Sample

_RAW_SHOWN = 64


def dump(data: PerfData) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for offset, size, record in data.in_file_order():
        name, details = _describe(record)
        counts[name] += 1
        place = f"{record.time_ns} {offset:#x} [{size:#x}]"
        yield text.printable(f"{place}: PERF_RECORD_{name}{details}")
        if isinstance(record, Sample):
            yield from _sample_parts(record)
    yield from ("", "Aggregated stats:", f"{'TOTAL':>16} events: {counts.total():10}")
    for name, count in counts.items():
        yield f"{name:>16} events: {count:10}"
    if data.build_ids:
        yield from ("", "Build ids:")
    for path, build_id in data.build_ids.items():
        yield text.printable(f"{build_id.hex()} {path}")


def _describe(record: Record) -> tuple[str, str]:
    if isinstance(record, Sample):
        where = f"(IP, {record.mode:#x}): {record.pid}/{record.tid}: {record.ip:#x}"
        rest = f"period: {record.period} addr: {record.address:#x} event: {record.event.name}"
        return "SAMPLE", f"{where} {rest}"
    if isinstance(record, r.Mmap):
        return f"MMAP{record.version}" if record.version > 1 else "MMAP", _mapping(record)
    if isinstance(record, r.Comm):
        cause = " exec" if record.is_exec else ""
        return "COMM", f"{cause}: {record.name}:{record.pid}/{record.tid}"
    if isinstance(record, r.Task):
        tasks = f"({record.pid}:{record.tid}):({record.parent_pid}:{record.parent_tid})"
        return "EXIT" if record.is_exit else "FORK", tasks
    if isinstance(record, r.Lost):
        return r.NAMES[record.type], f": id:{record.id}: lost:{record.lost}"
    if isinstance(record, r.Ksymbol):
        span = f"addr {record.address:016x} len {record.length}"
        return "KSYMBOL", f" {span} type {record.kind} flags {record.removed:#x} name {record.name}"
    if isinstance(record, r.BpfEvent):
        return "BPF_EVENT", f" type {record.kind}, id {record.program_id}, tag {record.tag.hex()}"
    return r.NAMES.get(record.type, f"UNKNOWN({record.type})"), ""


def _mapping(m: r.Mmap) -> str:
    file = f" <{m.build_id.hex()}>" if m.build_id else ""
    if m.version == 3 or (m.version == 2 and not m.build_id):
        file = f" {m.device[0]:02x}:{m.device[1]:02x} {m.inode} {m.generation}{file}"
    access = "".join(letter if m.prot >> bit & 1 else "-" for bit, letter in enumerate("rwx"))
    span = f"[{m.address:#x}({m.length:#x}) @ {m.offset:#x}{file}]"
    return f" {m.pid}/{m.tid}: {span}: {access}{'s' if m.flags & 1 else 'p'} {m.path}"


def _sample_parts(sample: Sample) -> Iterator[str]:
    if sample.callchain:
        yield f"... chain: nr:{len(sample.callchain)}"
        yield from (f"..... {n:2}: {address:016x}" for n, address in enumerate(sample.callchain))
    if sample.raw:
        more = "..." if len(sample.raw) > _RAW_SHOWN else ""
        yield f"... raw: size {len(sample.raw)}: {sample.raw[:_RAW_SHOWN].hex()}{more}"
    if sample.registers:
        yield "... user regs: " + " ".join(f"{value:#x}" for value in sample.registers)
    if sample.user_stack:
        yield f"... ustack: size {len(sample.user_stack)}"
    if sample.weight:
        yield f"... weight: {sample.weight}"
