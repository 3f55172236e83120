"""Cuts a stream of bytes into records, through any zstd compression."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

from bpfload.errors import FormatError
from bpfload.perfdata import records as r

if TYPE_CHECKING:
    from zstandard import ZstdDecompressionObj

_CHUNK = 1 << 20
# zstd can turn 4 bytes into 128 KiB, so it is fed a little at a time.
_COMPRESSED_STEP = 512
_MOST_TRACING_DATA = 1 << 28
# What one compressed byte may stand for, with _CREDIT bytes counted on top of the real ones. Equal
# copies of a stack shrink over a thousand times, but each record's time takes a byte or more.
MOST_BYTES_PER_BYTE, MOST_RECORDS_PER_BYTE, _CREDIT = 8192, 16, 4096


def damaged(offset: int, cause: str) -> FormatError:
    what = f"the recording is damaged at offset {offset} ({offset:#x})"
    return FormatError(what, cause, "record it again, or fetch another copy")


class Run:
    """Records that are adjacent in the stream: any number of samples, or one of another type."""

    __slots__ = ("compressed", "offset", "records", "type")

    def __init__(self, kind: int, records: list[bytes], offset: int, compressed: bool) -> None:
        self.type, self.records, self.offset, self.compressed = kind, records, offset, compressed

    def offsets(self) -> Iterator[int]:
        """Of each record; in compressed data, that of the record which holds it."""
        offset = self.offset
        for record in self.records:
            yield offset
            offset += 0 if self.compressed else len(record)


class RecordStream:
    def __init__(
        self, file: IO[bytes], order: str, start: int, end: int | None, warn: Callable[..., None]
    ) -> None:
        """`file` stands at `start`. Without an `end`, the records run to the end of the file."""
        self._file, self._order, self._warn = file, order, warn
        self._position, self._end = start, end
        self._header = struct.Struct(order + "I2xH").unpack_from
        self._zstd: ZstdDecompressionObj | None = None
        self._inflated = b""
        self._stored, self._bytes_out, self._records_out = _CREDIT, 0, 0

    def __iter__(self) -> Iterator[Run]:
        data = b""
        while chunk := self._read(_CHUNK):
            data += chunk
            base, at = self._position - len(data), 0
            while run := self._next_run(data, at, base + at, compressed=False):
                at += sum(map(len, run.records))
                if run.type in (r.COMPRESSED, r.COMPRESSED2):
                    yield from self._inflate(run)
                    continue
                if run.type in (r.TRACING_DATA, r.AUXTRACE):
                    size = self._outside_size(run)
                    outside = self._finish_outside(data[at : at + size], size, run.type)
                    run.records[0] += outside
                    at += size
                yield run
            data = data[at:]
        offset = self._position - len(data)
        if data and self._position == self._end:
            raise damaged(offset, "a record runs past the end of the data section")
        if data or self._inflated or (self._end or 0) > self._position:
            self._warn(f"the recording is cut short; it is read up to offset {offset}", is_cut=True)

    def _next_run(self, data: bytes, at: int, offset: int, *, compressed: bool) -> Run | None:
        header, end, start = self._header, len(data), at
        samples: list[bytes] = []
        while at + 8 <= end:
            kind, size = header(data, at)
            if kind != r.SAMPLE or size < 8 or at + size > end:
                if samples or at + size > end:
                    break
                if size < 8:
                    raise damaged(offset, f"a record's size is {size}, less than its header")
                return Run(kind, [data[start : start + size]], offset, compressed)
            samples.append(data[at : (at := at + size)])
        return Run(r.SAMPLE, samples, offset, compressed) if samples else None

    def _read(self, size: int) -> bytes:
        data = self._file.read(size if self._end is None else min(size, self._end - self._position))
        self._position += len(data)
        return data

    def _outside_size(self, run: Run) -> int:
        """Two kinds of record are followed by data that their size leaves out."""
        field = struct.Struct(self._order + ("8xI" if run.type == r.TRACING_DATA else "8xQ"))
        if len(run.records[0]) < field.size:
            raise damaged(run.offset, "the record is too short for its type")
        size: int = field.unpack_from(run.records[0])[0]
        if run.type == r.TRACING_DATA and size > _MOST_TRACING_DATA:
            raise damaged(run.offset, f"it claims {size} bytes of tracepoint formats")
        return size

    def _finish_outside(self, begun: bytes, size: int, kind: int) -> bytes:
        """Read the rest of such data. Formats are kept, and hardware traces dropped."""
        parts, missing = [begun], size - len(begun)
        while missing and (chunk := self._read(min(missing, _CHUNK))):
            missing -= len(chunk)
            if kind == r.TRACING_DATA:
                parts.append(chunk)
        if missing:
            self._warn(f"the recording is cut short at offset {self._position}", is_cut=True)
        return b"".join(parts) if kind == r.TRACING_DATA else b""

    def _inflate(self, outer: Run) -> Iterator[Run]:
        import zstandard

        payload = outer.records[0][8:]
        if outer.type == r.COMPRESSED2:
            size = int.from_bytes(payload[:8], "little" if self._order == "<" else "big")
            payload = payload[8 : 8 + size]
        if self._zstd is None:
            self._zstd = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        for start in range(0, len(payload), _COMPRESSED_STEP):
            piece = payload[start : start + _COMPRESSED_STEP]
            try:
                more = self._zstd.decompress(piece)
            except zstandard.ZstdError as error:
                raise damaged(outer.offset, str(error)) from None
            self._stored += len(piece)
            self._bytes_out += len(more)
            data, at = self._inflated + more, 0
            while run := self._next_run(data, at, outer.offset, compressed=True):
                at += sum(map(len, run.records))
                self._records_out += len(run.records)
                self._check_expansion(outer.offset)
                yield run
            self._inflated = data[at:]

    def _check_expansion(self, offset: int) -> None:
        if (
            self._bytes_out > MOST_BYTES_PER_BYTE * self._stored
            or self._records_out > MOST_RECORDS_PER_BYTE * self._stored
        ):
            most = f"{MOST_BYTES_PER_BYTE} bytes or {MOST_RECORDS_PER_BYTE} records"
            raise damaged(offset, f"it expands to over {most} for each compressed byte")
