"""Reads perf.data files, bpfload's and perf's."""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from bpfload.errors import BpfWarning, FormatError, UnsupportedError, UsageError, within
from bpfload.formats import tracepoints
from bpfload.perfdata import attr as a
from bpfload.perfdata import features
from bpfload.perfdata import records as r
from bpfload.perfdata.attr import Attr, Event
from bpfload.perfdata.deferred import Joiner
from bpfload.perfdata.order import Sorter, Timed
from bpfload.perfdata.samples import Sample, SampleFormat
from bpfload.perfdata.stream import RecordStream, Run, damaged

Record = Sample | r.Sideband

HEADER_SIZE, _PIPE_HEADER_SIZE = 104, 16
MOST_EVENTS, MOST_IDS, MOST_FEATURE_BYTES = 1 << 14, 1 << 22, features.MOST_BYTES
_ORDERS = {b"PERFILE2": "<", b"2ELIFREP": ">"}
_FEATURES_READ = {features.TRACING_DATA, features.BUILD_IDS, features.EVENT_NAMES}
_FEATURES_READ |= {features.JIT_MAPS, features.GAPS, *features.STRINGS.values()}


class PerfData:
    """An open recording. Iterating gives its records in time order.

    In pipe mode the header is part of the stream, so `events` and `build_ids` fill up as records
    are read. Whatever is amiss but readable gives a BpfWarning.
    """

    def __init__(self, source: str | os.PathLike[str] | IO[bytes]) -> None:
        self.events: list[Event] = []
        self.build_ids: dict[str, bytes] = {}
        self.machine: dict[str, str] = {}  # hostname, release, version, arch
        self.tracepoint_fields: dict[int, list[tracepoints.TracepointField]] = {}
        self.jit_maps: dict[int, bytes] = {}  # those of containers, by the pid outside
        self.gaps: list[tuple[str, str, int | None]] = []  # the kind, the message and a count
        self._formats: list[SampleFormat] = []
        self._numbers: dict[int, int] = {}  # sample id -> index in events
        self._id_count = 0
        self._time_offsets: set[int] = set()  # in the events' samples; 0 for none
        self._warned: set[str] = set()
        self._start, self._consumed = _PIPE_HEADER_SIZE, False
        self._end: int | None = None
        self._owns_file = isinstance(source, str | os.PathLike)
        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            with self._reading():
                self._file: IO[bytes] = open(source, "rb")  # noqa: SIM115
        else:
            self.name, self._file = str(getattr(source, "name", "the recording")), source
        try:
            with self._reading():
                self._read_header()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._owns_file:
            self._file.close()

    def __enter__(self) -> PerfData:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Record]:
        for batch in self.batches():
            yield from map(self.decode, batch)

    def in_file_order(self) -> Iterator[tuple[int, int, Record]]:
        """The offset, size and content of every record, perf's own bookkeeping included."""
        with self._reading():
            for run in self._runs():
                for entry in self._timed(run):
                    yield entry[2], len(entry[1]), self.decode(entry)

    def batches(self) -> Iterator[list[Timed]]:
        """The kernel's records in time order and not yet decoded, for readers in a hurry."""
        joiner = Joiner(self.order, self.decode)
        yield from joiner.joined(self._sorted_batches())
        if joiner.unjoined:
            self._warn(f"{joiner.unjoined} samples lack their user frames, which never came")

    def _sorted_batches(self) -> Iterator[list[Timed]]:
        sorter = Sorter()
        with self._reading():
            for run in self._runs():
                if run.type == r.FINISHED_ROUND:
                    yield sorter.finish_round()
                elif run.type < r.HEADER_ATTR and run.type in r.NAMES:
                    size = sum(map(len, run.records))
                    if overflow := sorter.add(self._timed(run), size):
                        yield overflow
            yield sorter.finish()

    def decode(self, entry: Timed) -> Record:
        time_ns, data, offset = entry
        try:
            (kind,) = self._u32(data)
            if kind == r.SAMPLE:
                return self._format_of(data).decode(data)
            return r.decode(data, self.order, self._trailer(data, kind)[0], time_ns)
        except struct.error as error:
            with within(self.name):
                raise damaged(offset, f"the record does not fit its type: {error}") from None

    def format_at(self, entry: Timed) -> SampleFormat:
        try:
            return self._format_of(entry[1])
        except struct.error as error:
            with within(self.name):
                raise damaged(entry[2], str(error)) from None

    def _format_of(self, sample: bytes) -> SampleFormat:
        if len(self._formats) == 1:
            return self._formats[0]
        if not self._formats:
            raise struct.error("a sample comes before any event")
        offsets = self._formats[0].offsets
        at = offsets.get(a.IDENTIFIER) or offsets.get(a.ID)
        sample_id = self._u64(sample, at)[0] if at else 0
        if sample_id and sample_id not in self._numbers:
            raise struct.error(f"no event has the id {sample_id}")
        return self._formats[self._numbers.get(sample_id, 0)]

    def event_with_id(self, sample_id: int) -> Event | None:
        return self.events[self._numbers[sample_id]] if sample_id in self._numbers else None

    def _timed(self, run: Run) -> list[Timed]:
        if (
            run.type == r.SAMPLE
            and len(self._time_offsets) == 1
            and (common := min(self._time_offsets))
        ):
            u64 = self._u64
            if min(map(len, run.records)) >= common + 8:
                times = [u64(data, common)[0] for data in run.records]
                return list(zip(times, run.records, run.offsets(), strict=True))
        timed = []
        for data, offset in zip(run.records, run.offsets(), strict=True):
            with _fitting(offset):
                if run.type == r.SAMPLE:
                    at = self._format_of(data).offsets.get(a.TIME)
                    timed.append((self._u64(data, at)[0] if at else 0, data, offset))
                else:
                    timed.append((self._trailer(data, run.type)[1], data, offset))
        return timed

    def _trailer(self, data: bytes, kind: int) -> tuple[int, int]:
        """The size of the sample id that ends a record, and the time in it."""
        if kind >= r.HEADER_ATTR or kind not in r.NAMES or not self._formats:
            return 0, 0
        layout = self._formats[0]
        if len(data) < 8 + layout.trailer_size and len(self._formats) == 1:
            raise struct.error("it has no room for its sample id")
        if back := layout.trailer_offsets.get(a.IDENTIFIER) or layout.trailer_offsets.get(a.ID):
            layout = self._formats[self._numbers.get(self._u64(data, -back)[0], 0)]
        back = layout.trailer_offsets.get(a.TIME)
        return layout.trailer_size, self._u64(data, -back)[0] if back else 0

    def _runs(self) -> Iterator[Run]:
        if self._file.seekable():
            self._file.seek(self._start)
        elif self._consumed:
            raise UsageError("a pipe can be read only once", remedy="save it to a file first")
        self._consumed = True
        if self._is_pipe:
            self.events, self._formats, self._numbers, self._id_count = [], [], {}, 0
            self._time_offsets.clear()
        for run in RecordStream(self._file, self.order, self._start, self._end, self._warn):
            if run.type not in r.NAMES:
                self._warn(f"records of the unknown type {run.type} are skipped")
            elif run.type >= r.HEADER_ATTR:
                with _fitting(run.offset):
                    self._absorb(run.type, run.records[0])
            yield run

    def _absorb(self, kind: int, data: bytes) -> None:
        """Take in a piece of the header that comes as a record."""
        if kind == r.HEADER_ATTR and self._is_pipe:
            self._add_event(data[8:], data[8 + self._u32(data, 12)[0] :])
        elif kind == r.HEADER_FEATURE:
            self._read_feature(self._u64(data, 8)[0], data[16:])
        elif kind == r.BUILD_ID:
            self._read_feature(features.BUILD_IDS, data)
        elif kind == r.TRACING_DATA:
            self._read_feature(features.TRACING_DATA, data)
        elif kind == r.EVENT_UPDATE and (update := r.updated_name(data, self.order)):
            self._rename(self._numbers.get(update[0]), update[1])

    def _read_header(self) -> None:
        start = self._file.read(_PIPE_HEADER_SIZE)
        if start[:8] not in _ORDERS or len(start) < _PIPE_HEADER_SIZE:
            cause = f"at offset 0 it has {start[:8]!r}" if start else "it is empty"
            raise FormatError("this is not a perf.data file", cause, "bpfload record writes one")
        self.order = _ORDERS[start[:8]]
        self._u32 = struct.Struct(self.order + "I").unpack_from
        self._u64 = struct.Struct(self.order + "Q").unpack_from
        self._is_pipe = self._u64(start, 8)[0] == _PIPE_HEADER_SIZE
        if self._is_pipe:
            return
        if not self._file.seekable():
            self._spool(start)
        self._size = self._file.seek(0, os.SEEK_END)
        header = struct.unpack(self.order + "16x5Q16x4Q", self._section(0, HEADER_SIZE, 0))
        entry_size, attrs_at, attrs_size, self._start, data_size = header[:5]
        if not 80 <= entry_size <= 4096 or attrs_size % entry_size:
            raise damaged(16, f"event descriptions of {entry_size} bytes cannot fill {attrs_size}")
        if not HEADER_SIZE <= self._start <= self._size:
            raise damaged(40, f"the data is said to start at {self._start}")
        table = self._section(attrs_at, attrs_size, 24)
        for at in range(0, attrs_size, entry_size):
            place = at + entry_size - 16
            ids_at, ids_size = struct.unpack_from(self.order + "QQ", table, place)
            with _fitting(attrs_at + at):
                self._add_event(table[at:place], self._section(ids_at, ids_size, attrs_at + place))
        bits = [64 * n + b for n, word in enumerate(header[5:]) for b in range(64) if word >> b & 1]
        if data_size and bits:
            self._end = self._start + data_size
            self._read_features(bits, self._end)
        elif data_size and self._start + data_size >= self._size:
            self._warn("the recording was cut short, or has no header tables", is_cut=True)
        else:
            message = "the recording was cut short; it is read up to its last whole record"
            self._warn(message, is_cut=True)

    def _spool(self, start: bytes) -> None:
        """A file's tables come after its data, so one that arrives by a pipe is stored first."""
        import shutil
        import tempfile

        pipe, self._file = self._file, tempfile.TemporaryFile()  # noqa: SIM115
        owned, self._owns_file = self._owns_file, True
        self._file.write(start)
        shutil.copyfileobj(pipe, self._file)
        if owned:
            pipe.close()

    def _read_features(self, bits: list[int], table: int) -> None:
        if features.DIRECTORY in bits:
            raise UnsupportedError("this is part of a recording made with perf record --threads")
        for at, bit in zip(range(table, table + 16 * len(bits), 16), bits, strict=True):
            offset, size = self._size, 1
            if at + 16 <= self._size:
                offset, size = struct.unpack(self.order + "QQ", self._section(at, 16, at))
            if offset + size > self._size:
                message = f"the recording is cut short at offset {self._size}: tables are missing"
                self._warn(message, is_cut=True)
            elif bit in _FEATURES_READ:
                with _fitting(offset):
                    self._read_feature(bit, self._section(offset, size, at))

    def _read_feature(self, bit: int, data: bytes) -> None:
        if bit == features.BUILD_IDS:
            self.build_ids.update(file[:2] for file in features.read_build_ids(data, self.order))
        elif bit == features.TRACING_DATA:
            self.tracepoint_fields.update(tracepoints.read_formats(data))
        elif bit == features.JIT_MAPS:
            self.jit_maps.update(features.read_jit_maps(data, self.order))
        elif bit == features.GAPS:
            self.gaps = features.read_gaps(data)
        elif bit == features.EVENT_NAMES:
            for number, (name, first) in enumerate(features.read_event_names(data, self.order)):
                self._rename(number if first is None else self._numbers.get(first), name)
        for name, string_bit in features.STRINGS.items():
            if bit == string_bit:
                self.machine[name] = features.read_string(data, self.order)[0]

    def _add_event(self, attr_data: bytes, id_data: bytes) -> None:
        count = len(id_data) // 8
        self._id_count += count
        if len(self.events) >= MOST_EVENTS or self._id_count > MOST_IDS:
            raise struct.error(f"there are over {MOST_EVENTS} events or {MOST_IDS} event ids")
        attr = Attr.unpack(attr_data, self.order)
        event = Event(attr.generic_name, attr, struct.unpack_from(f"{self.order}{count}Q", id_data))
        self._numbers.update(dict.fromkeys(event.ids, len(self.events)))
        self.events.append(event)
        self._formats.append(SampleFormat(event, self.order))
        self._time_offsets.add(self._formats[-1].offsets.get(a.TIME, 0))

    def _rename(self, number: int | None, name: str) -> None:
        if number is not None and number < len(self.events):
            self.events[number] = self.events[number]._replace(name=name[: r.LONGEST_NAME])
            self._formats[number] = SampleFormat(self.events[number], self.order)

    def _section(self, offset: int, size: int, named_at: int) -> bytes:
        if offset + size > self._size or size > MOST_FEATURE_BYTES:
            cause = f"{size} bytes at offset {offset} do not fit in a file of {self._size}"
            raise damaged(named_at, cause)
        self._file.seek(offset)
        return self._file.read(size)

    def _warn(self, message: str, *, is_cut: bool = False) -> None:
        # One note that it is cut short is enough, and so are a few about unknown types.
        topic = "cut" if is_cut else message
        if topic not in self._warned and (len(self._warned) < 20 or is_cut):
            self._warned.add(topic)
            warnings.warn(f"{self.name}: {message}", BpfWarning, stacklevel=2)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with within(self.name):
                yield
        except OSError as error:
            remedy = "check the path and its permissions; bpfload record writes such a file"
            raise UsageError(f"cannot read {self.name}", error.strerror or "", remedy) from None


@contextmanager
def _fitting(offset: int) -> Iterator[None]:
    try:
        yield
    except struct.error as error:
        raise damaged(offset, f"what is there does not fit its type: {error}") from None
