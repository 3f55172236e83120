"""The common helpers. What they say about the current task and the time comes from a `World`."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from errno import E2BIG, EAGAIN, EFAULT, EINVAL, ENOENT
from functools import partial
from random import Random

from bpfload import text
from bpfload.asm.encoding import signed
from bpfload.formats.abi.bpf import MapType
from bpfload.target import Target
from bpfload.vm.machine import HelperFunction, Machine
from bpfload.vm.maps import EXIST, SimulatedMap
from bpfload.vm.memory import BYTE_ORDER, Fault, Region
from bpfload.vm.task import World, made_up_task

_CONVERSION = re.compile(r"%([-+ 0]*\d{0,3})(l{0,2})([diuxXcs%]|p\w*)")
_ADDRESS_SIZES = {"pi4": 4, "pi6": 16}
_MAX_LOOPS = 1 << 23


@dataclass
class Helpers:
    target: Target | None = None  # whose types describe the task
    world: World = field(default_factory=World)
    printed: list[str] = field(default_factory=list)
    reserved: dict[int, tuple[SimulatedMap, Region]] = field(default_factory=dict)
    random: Random = field(default_factory=lambda: Random(0))
    _tasks: dict[object, int] = field(default_factory=dict)

    def table(self) -> dict[str, HelperFunction]:
        def now(m: Machine) -> int:
            return self.world.time_ns

        table: dict[str, HelperFunction] = {
            "map_lookup_elem": _lookup,
            "map_lookup_percpu_elem": lambda m: _lookup(m) if m.get(3) == self.world.cpu else 0,
            "map_update_elem": _update,
            "map_delete_elem": lambda m: m.map_in(1).delete(_key(m)),
            "map_push_elem": _push,
            "map_pop_elem": partial(_take, remove=True),
            "map_peek_elem": partial(_take, remove=False),
            **{f"probe_read{space}": _read for space in ("", "_kernel", "_user")},
            **{f"probe_read{space}_str": _read_string for space in ("", "_kernel", "_user")},
            "copy_from_user": _read,
            **{f"ktime_get{clock}_ns": now for clock in ("", "_boot", "_coarse", "_tai")},
            "get_prandom_u32": lambda m: self.random.getrandbits(32),
            "get_smp_processor_id": lambda m: self.world.cpu,
            "get_numa_node_id": lambda m: 0,
            "get_current_pid_tgid": lambda m: self.world.pid << 32 | self.world.thread_id,
            "get_ns_current_pid_tgid": self._ids_in_namespace,
            "get_current_uid_gid": lambda m: self.world.gid << 32 | self.world.uid,
            "get_current_cgroup_id": lambda m: self.world.cgroup_id,
            "get_current_task": self._task,
            "get_current_task_btf": self._task,
            "task_pt_regs": self._saved_registers,
            "get_attach_cookie": lambda m: self.world.cookie,
            "get_func_ip": lambda m: self.world.function,
            "get_current_comm": self._comm,
            "get_stack": self._stack,
            "get_stackid": self._stack_id,
            "trace_printk": self._printk,
            "trace_vprintk": self._vprintk,
            "perf_event_output": lambda m: _send(m, m.map_in(2), _bytes(m, 4, 5)),
            "ringbuf_output": self._output,
            "ringbuf_reserve": self._reserve,
            "ringbuf_submit": partial(self._release, submit=True),
            "ringbuf_discard": partial(self._release, submit=False),
            "skb_load_bytes": _load_packet,
            "strncmp": _compare,
            "tail_call": _tail_call,
            "loop": _loop,
        }
        return {f"bpf_{name}": function for name, function in table.items()}

    def _task(self, m: Machine) -> int:
        world = self.world
        if world.task or not self.target:
            return world.task
        identity = world.pid, world.tid, world.comm
        if identity not in self._tasks:
            self._tasks[identity] = made_up_task(m.memory, self.target, world)
        return self._tasks[identity]

    def _saved_registers(self, m: Machine) -> int:
        size = self.target.arch.pt_regs_size if self.target else 0
        return m.memory.allocate("", bytes(size), writable=False).start

    def _ids_in_namespace(self, m: Machine) -> int:
        ids = struct.pack("<II", self.world.thread_id, self.world.pid)
        fits = _size(m, 4) == len(ids)
        _fill(m, 3, _size(m, 4), ids if fits else b"")
        return 0 if fits else -EINVAL

    def _comm(self, m: Machine) -> int:
        size = _size(m, 2)
        _fill(m, 1, size, self.world.comm_bytes[: max(size - 1, 0)])
        return 0

    def _frames(self, size: int) -> bytes:
        return b"".join(ip.to_bytes(8, BYTE_ORDER) for ip in self.world.stack[: size // 8])

    def _stack(self, m: Machine) -> int:
        frames = self._frames(_size(m, 3))
        _fill(m, 2, _size(m, 3), frames)
        return len(frames) or -EFAULT

    def _stack_id(self, m: Machine) -> int:
        stacks = m.map_in(2)
        value = self._frames(stacks.spec.value_size).ljust(stacks.spec.value_size, b"\0")
        if not self.world.stack:
            return -EFAULT
        for key, region in stacks.values.items():
            if region.data == value:
                return int.from_bytes(key, BYTE_ORDER)
        stack_id = len(stacks.values)
        return stacks.update(stack_id.to_bytes(4, BYTE_ORDER), value) or stack_id

    def _printk(self, m: Machine) -> int:
        registers = iter((3, 4, 5))
        return self._print(m, lambda: m.get(next(registers)))

    def _vprintk(self, m: Machine) -> int:
        data = _bytes(m, 3, 4)
        words = (int.from_bytes(data[at : at + 8], BYTE_ORDER) for at in range(0, len(data), 8))
        return self._print(m, words.__next__)

    def _print(self, m: Machine, argument: Callable[[], int]) -> int:
        def convert(match: re.Match[str]) -> str:
            flags, long, kind = match.groups()
            if kind == "%":
                return "%"
            value, bits = argument(), 64 if long else 32
            if kind in ("s", "pks", "pus"):
                return f"%{flags}s" % text.c_string(m.memory.peek(value, 512))
            if kind.lower() in _ADDRESS_SIZES:
                return _network_address(m, kind, value)
            if kind[0] == "p":
                return f"{value:016x}"
            if kind == "c":
                return f"%{flags}s" % text.decode(bytes([value & 0xFF]))
            return f"%{flags}{kind}" % (
                signed(value, bits) if kind in "di" else value % (1 << bits)
            )

        try:
            line = _CONVERSION.sub(convert, text.c_string(_bytes(m, 1, 2)))
        except StopIteration:
            return -EINVAL
        self.printed.append(line.removesuffix("\n"))
        m.notes.append(f"prints {line!r}")
        return len(text.encode(line))

    def _has_room(self, ring: SimulatedMap, size: int) -> bool:
        """Events are drained as they come, so only reservations take up the ring."""
        held = [len(region.data) for owner, region in self.reserved.values() if owner is ring]
        return sum((each + 15) & ~7 for each in (*held, size)) < ring.spec.max_entries

    def _output(self, m: Machine) -> int:
        ring, data = m.map_in(1), _bytes(m, 2, 3)
        return _send(m, ring, data) if self._has_room(ring, len(data)) else -EAGAIN

    def _reserve(self, m: Machine) -> int:
        ring, size = m.map_in(1), m.get(2)
        if not self._has_room(ring, size):
            return 0
        record = m.memory.allocate(f"{ring.spec.name}.record", m.memory.zeros(size))
        self.reserved[record.start] = ring, record
        m.memory.free_later(record)
        return record.start

    def _release(self, m: Machine, submit: bool) -> int:
        if m.get(1) not in self.reserved:
            raise Fault("r1 is not a reserved record", f"it holds {m.memory.describe(m.get(1))}")
        ring, record = self.reserved.pop(m.get(1))
        record.gone = "the record has been submitted or discarded"
        return _send(m, ring, bytes(record.data)) if submit else 0


def _size(m: Machine, register: int) -> int:
    return m.get(register) & 0xFFFF_FFFF


def _bytes(m: Machine, pointer: int, size: int) -> bytes:
    return m.memory.read(m.get(pointer), _size(m, size), padded=True) if _size(m, size) else b""


def _fill(m: Machine, pointer: int, size: int, data: bytes) -> None:
    if size:
        m.memory.read(m.get(pointer), size, padded=True)  # refuses a wild size before it is padded
        m.memory.write(m.get(pointer), data.ljust(size, b"\0"))


def _network_address(m: Machine, kind: str, pointer: int) -> str:
    """As the kernel prints it: with a small i, IPv4 has leading zeros and IPv6 no colons."""
    size = _ADDRESS_SIZES[kind.lower()]
    data = m.memory.peek(pointer, size).ljust(size, b"\0")
    if size == 16:
        return data.hex(":", 2) if kind == "pI6" else data.hex()
    return ".".join(f"{byte:03}" if kind == "pi4" else str(byte) for byte in data)


def _key(m: Machine) -> bytes:
    return m.memory.read(m.get(2), m.map_in(1).spec.key_size)


def _lookup(m: Machine) -> int:
    region = m.map_in(1).lookup(_key(m))
    return region.start if region else 0


def _update(m: Machine) -> int:
    value = m.memory.read(m.get(3), m.map_in(1).spec.value_size, padded=True)
    return m.map_in(1).update(_key(m), value, m.get(4))


def _push(m: Machine) -> int:
    found = m.map_in(1)
    if len(found.queue) >= found.spec.max_entries:
        if m.get(3) != EXIST:
            return -E2BIG
        del found.queue[:1]
    found.queue.append(m.memory.read(m.get(2), found.spec.value_size, padded=True))
    return 0


def _take(m: Machine, remove: bool) -> int:
    found = m.map_in(1)
    end = -1 if found.spec.type == MapType.STACK else 0
    if not found.queue:
        _fill(m, 2, found.spec.value_size, b"")
        return -ENOENT
    m.memory.write(m.get(2), found.queue.pop(end) if remove else found.queue[end])
    return 0


def _read(m: Machine) -> int:
    size = _size(m, 2)
    data = m.memory.peek(m.get(3), size)
    _fill(m, 1, size, data if len(data) == size else b"")
    return 0 if len(data) == size else _unreadable(m)


def _read_string(m: Machine) -> int:
    size = _size(m, 2)
    data, ended, _ = m.memory.peek(m.get(3), size).partition(b"\0")
    if not ended and len(data) < size:
        _fill(m, 1, size, b"")
        return _unreadable(m)
    if not size:
        return 0
    stack = m.memory.near(m.get(1))
    m.memory.read(m.get(1), size, padded=True)
    m.memory.write(m.get(1), data[: size - 1] + b"\0")
    # The verifier counts the whole buffer as set, although the bytes after the NUL are left alone.
    if stack and stack.written is not None:
        at = m.get(1) - stack.start
        stack.written[at : at + size] = b"\1" * size
    return min(len(data) + 1, size)


def _unreadable(m: Machine) -> int:
    m.notes.append(f"{m.memory.describe(m.get(3))} is unreadable")
    return -EFAULT


def _send(m: Machine, output: SimulatedMap, data: bytes) -> int:
    if output.spec.type not in (MapType.RINGBUF, MapType.PERF_EVENT_ARRAY):
        raise Fault(f"{output.spec.name} is not a ring buffer or a perf event array")
    output.queue.append(data)
    m.notes.append(f"sends {len(data)} bytes to {output.spec.name}")
    return 0


def _load_packet(m: Machine) -> int:
    at, size = _size(m, 2), _size(m, 4)
    data = m.packet[at : at + size]
    _fill(m, 3, size, data if len(data) == size else b"")
    return 0 if len(data) == size else -EFAULT


def _compare(m: Machine) -> int:
    left = _bytes(m, 1, 2).partition(b"\0")[0]
    right = m.memory.peek(m.get(3), _size(m, 2)).partition(b"\0")[0]
    return (left > right) - (left < right)


def _tail_call(m: Machine) -> int | None:
    slot = m.map_in(2).spec.name, _size(m, 3)
    code = m.tail_calls.get(slot)
    if code and m.tail_call(code, m.get(1)):
        m.notes.append(f"continues in {code.name}")
        return None
    m.notes.append("too many tail calls" if code else f"{slot[0]}[{slot[1]}] is empty")
    return -ENOENT


def _loop(m: Machine) -> int | None:
    count, function, context = _size(m, 1), m.get(2), m.get(3)
    if m.get(4) or count > _MAX_LOOPS:
        return -EINVAL if m.get(4) else -E2BIG

    def turn(done: int, stop: int) -> int | None:
        if stop or done == count:
            return done
        m.call_back(function, (done, context), partial(turn, done + 1))
        return None

    return turn(0, 0)
