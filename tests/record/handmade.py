"""Builds perf.data files byte by byte, in either byte order, with no help from bpfload."""

import struct
from pathlib import Path

IP, TID, TIME, CALLCHAIN, PERIOD, RAW, IDENTIFIER = 1, 2, 4, 32, 256, 1024, 1 << 16
PLAIN = IDENTIFIER | IP | TID | TIME | PERIOD | CALLCHAIN
USER = 2**64 - 512


def text(value, multiple=8):
    return value.encode() + bytes(multiple - len(value.encode()) % multiple)


class File:
    """Events are (name, type, config, sample_type), and have the ids 1, 2 and so on."""

    def __init__(self, order="<", events=(("cpu-clock", 1, 0, PLAIN),)):
        self.order, self.events, self.data = order, events, []

    def pack(self, layout, *values):
        return struct.pack(self.order + layout, *values)

    def record(self, kind, body, misc=2):
        self.data.append(self.pack("IHH", kind, misc, 8 + len(body)) + body)

    def sideband(self, kind, body, time=0, misc=2):
        self.record(kind, body + self.pack("iiQQ", 0, 0, time, 1), misc)

    def comm(self, pid, tid, name, time=0, misc=0):
        self.sideband(3, self.pack("ii", pid, tid) + text(name), time, misc)

    def fork(self, pid, parent, tid, time):
        self.sideband(7, self.pack("4iQ", pid, parent, tid, parent, time), time, 0)

    def mmap2(self, pid, address, length, offset, path, time=0):
        body = self.pack("iiQQQIIQQII", pid, pid, address, length, offset, 0, 0, 0, 0, 5, 2)
        self.sideband(10, body + text(path), time)

    def mmap3(self, pid, address, length, offset, path, build_id):
        body = self.pack("iiQQQIIQQII", pid, pid, address, length, offset, 8, 1, 77, 9, 5, 2)
        self.sideband(21, body + self.pack("4x20s", build_id) + text(path))

    def sample(self, pid, tid, time, period, chain, event=1, raw=None):
        body = self.pack("QQiiQQ", event, chain[0] if chain else 0, pid, tid, time, period)
        body += self.pack(f"{len(chain) + 2}Q", len(chain) + 1, USER, *chain)
        self.record(
            9, body if raw is None else body + self.pack("I", len(raw) + 4) + raw + bytes(4)
        )

    def attr(self, kind, config, sample_type):
        sample_id_all = bytes([0, 0, 0x04 if self.order == "<" else 0x20, 0, 0, 0, 0, 0])
        return self.pack("IIQQQQ8s80x", kind, 128, config, 1, sample_type, 0, sample_id_all)

    def to_bytes(self):
        count, data = len(self.events), b"".join(self.data)
        ids = self.pack(f"{count}Q", *range(1, count + 1))
        attrs, names = b"", self.pack("II", count, 128)
        for n, (name, *attr) in enumerate(self.events):
            attrs += self.attr(*attr) + self.pack("QQ", 104 + 8 * n, 8)
            label = text(name, 64)
            names += (
                self.attr(*attr) + self.pack("II", 1, len(label)) + label + self.pack("Q", n + 1)
            )
        self.start = 104 + len(ids) + len(attrs)
        magic = int.from_bytes(b"PERFILE2", "little")
        places = (104 + len(ids), len(attrs), self.start, len(data))
        header = self.pack("7Q16x4Q", magic, 104, 144, *places, 1 << 12, 0, 0, 0)
        table = self.pack("QQ", self.start + len(data) + 16, len(names))
        return header + ids + attrs + data + table + names

    def save(self, path="perf.data"):
        Path(path).write_bytes(self.to_bytes())
