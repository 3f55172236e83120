"""Adds to a call chain the Python frames that the walker saw, or says why there are none."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence

from bpfload.errors import BpfWarning
from bpfload.perfdata.records import PROT_EXEC, Ksymbol, Mmap
from bpfload.perfdata.samples import CONTEXT_MAX, CONTEXT_USER
from bpfload.stacks.python.mixing import interleaved
from bpfload.stacks.python.news import NewsSource, PythonNews, PythonStack
from bpfload.stacks.python_symbols import PythonLine, symbol_for
from bpfload.stacks.symbolizer import Symbolizer
from bpfload.tuples import NamedTuple

_MOST_LINES, _MOST_FILES = 1 << 17, 1 << 14
_NO_WALKER = "they take root, and a kernel from 5.17 with BTF"
_NO_FILE = "their interpreter's file cannot be read, or does not export its symbols"
_NO_ROOM = "the buffer for their names was full, or the probe left the walker no room on its stack"


class _LoadedInterpreter(NamedTuple):
    minor: int
    evaluator: range  # addresses in the process
    code: range


class PythonFrames:
    """A recording changes the three public attributes.

    tell         gets each reason why frames are missing, once
    announce     gets each new symbol
    may_capture  lets mappings be read from /proc, of a process that ran before it was watched
    """

    def __init__(self, symbolizer: Symbolizer, source: NewsSource | None) -> None:
        self._symbolizer, self._news = symbolizer, PythonNews(source) if source else None
        self.tell: Callable[[str], object] = lambda text: warnings.warn(text, BpfWarning, 1)
        self.announce: Callable[[Ksymbol], object] = bool
        self.may_capture = True
        self._addresses: dict[PythonLine, int] = {}
        self._holders: dict[tuple[str, int, bytes | None], bool] = {}
        self._symbols = 0
        self._told: set[str] = set()

    def poll(self) -> None:
        if self._news:
            self._news.take()

    def close(self) -> None:
        if self._news:
            self.poll()
            self._news.source.close()

    def added_to(
        self, pid: int, number: int, chain: Sequence[int], bounds: Sequence[int] | int
    ) -> tuple[Sequence[int], bool]:
        """Give a user chain in perf's form with the stack of that number, and whether it is cut.

        `bounds` are those of an unwound chain. For one that came from frame pointers, it is how
        many of its first addresses do not depend on those.
        """
        has_interpreter = self.look_at(pid)
        stack = self._news.stack(number) if self._news and number > 1 else None
        if not stack:
            if number and has_interpreter and self._news:
                self._tell_once(f"some stacks lack their Python frames: {_NO_ROOM}")
            return chain, False
        if self.may_capture and not has_interpreter:
            self._symbolizer.capture_for(pid, [stack.interpreter])
        native: tuple[Sequence[int], Sequence[float]]
        native = (
            self._linked(pid, chain, bounds, stack) if isinstance(bounds, int) else (chain, bounds)
        )
        loaded = self._interpreter_at(pid, stack.interpreter)
        if not loaded or loaded.minor != stack.minor:
            if not self._told:
                self._tell_once(f"some stacks lack their Python frames: {_NO_FILE}")
            return native[0], False
        if len(self._addresses) > _MOST_LINES:
            self._addresses.clear()
            self._symbolizer.python_lines.clear()
        whole = range(0) if isinstance(bounds, int) else loaded.code
        mixed = interleaved(
            native[0], native[1], stack.runs, self._address_of, loaded.evaluator, whole
        )
        return mixed, stack.is_cut

    def look_at(self, pid: int) -> bool:
        """Say whether a process has an interpreter that can be walked, and tell of any other."""
        space = self._symbolizer.processes.space(pid)
        if None not in space.interpreters:
            found = (
                self._interpreter_at(pid, mapping.address)
                for mapping in space.mappings.values()
                if mapping.prot & PROT_EXEC and self._holds_interpreter(mapping)
            )
            space.interpreters[None] = any(list(found))
        return bool(space.interpreters[None])

    def _holds_interpreter(self, mapping: Mmap) -> bool:
        key = mapping.path, mapping.inode, mapping.build_id
        if key not in self._holders:
            if len(self._holders) > _MOST_FILES:
                self._holders.clear()
            binary = self._symbolizer.finder.find(mapping)
            self._holders[key] = bool(binary and binary.interpreter)
        return self._holders[key]

    def _interpreter_at(self, pid: int, address: int) -> _LoadedInterpreter | None:
        space = self._symbolizer.processes.space(pid)
        if address not in space.interpreters:
            mapping = space.mappings.at(address)
            space.interpreters[address] = mapping and self._identify(pid, mapping)
        loaded: _LoadedInterpreter | None = space.interpreters[address]
        return loaded

    def _identify(self, pid: int, mapping: Mmap) -> _LoadedInterpreter | None:
        binary = self._symbolizer.finder.find(mapping)
        if not (binary and (found := binary.interpreter)):
            return None
        mappings = self._symbolizer.processes.space(pid).mappings.values()
        if not found.layout:
            why = found.why_unknown
        elif any(_is_library(other, "ld-musl") for other in mappings):
            why = "it is built with musl, and bpfload knows the threads of glibc"
        elif not self._news:
            why = _NO_WALKER
        else:
            start = mapping.address - mapping.offset
            start += binary.file.file_offset(found.evaluator.start) or 0
            code = range(mapping.address, mapping.address + mapping.length)
            evaluator = range(start, start + found.evaluator.stop - found.evaluator.start)
            return _LoadedInterpreter(found.layout.minor, evaluator, code)
        self._tell_once(f"no Python frames for {mapping.path} (CPython {found.version}): {why}")
        return None

    def _linked(
        self, pid: int, chain: Sequence[int], certain: int, stack: PythonStack
    ) -> tuple[list[int], list[float]]:
        """The kernel follows a frame pointer that CPython may not keep. The walker checks it."""
        mappings = self._symbolizer.processes.space(pid).mappings
        links = []
        for address, top in stack.links:
            if not ((mapping := mappings.at(address)) and mapping.prot & PROT_EXEC):
                break
            links.append((address, top))
        theirs = [address for address in chain if address < CONTEXT_MAX]
        # At a function's entry the kernel may add its caller, of which there is no link yet.
        has_caller = links and theirs[1:2] != [links[0][0]] == theirs[2:3]
        first = theirs[: 2 if has_caller else certain]
        bounds = [*[-math.inf] * len(first), *(top for _, top in links)]
        return [CONTEXT_USER, *first, *(address for address, _ in links)], bounds

    def _address_of(self, line: PythonLine) -> int:
        if line not in self._addresses:
            symbol = symbol_for(line, self._symbols)
            self._symbols += 1
            self._addresses[line] = symbol.address
            self._symbolizer.apply(symbol)
            self.announce(symbol)
        return self._addresses[line]

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self.tell(message)


def _is_library(mapping: Mmap, name: str) -> bool:
    return bool(mapping.prot & PROT_EXEC) and os.path.basename(mapping.path).startswith(name)
