"""Runs inside gdb: samples addresses in glibc, and reports the variables that it sees at each.

$ORACLE holds the request as JSON. Nothing here knows of bpfload.
"""

import json
import os
import random

import gdb

REQUEST = json.loads(os.environ["ORACLE"])
OUT = "optimized out"


def in_scope(pc):
    """The variables of the innermost function at pc, which may be an inlined one."""
    found, block = {}, gdb.block_for_pc(pc)
    while block and not block.is_static:
        for symbol in block:
            if symbol.is_variable or symbol.is_argument:
                found.setdefault(symbol.name, symbol)
        if block.function:
            break
        block = block.superblock
    return found


def function_at(pc):
    block = gdb.block_for_pc(pc)
    while block and not block.function:
        block = block.superblock
    return block and block.function.name


def leaves(name, value, depth=0):
    """The integers and pointers in a variable, and in the struct that it points to."""
    kind = value.type.strip_typedefs()
    if kind.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_ENUM, gdb.TYPE_CODE_BOOL, gdb.TYPE_CODE_PTR):
        if kind.sizeof <= 8:
            yield name, read(value)
        if kind.code == gdb.TYPE_CODE_PTR and not depth and read(value) != OUT:
            target = kind.target().strip_typedefs()
            if target.code == gdb.TYPE_CODE_STRUCT:
                yield from members(name + "->", value.dereference(), target, depth)
    elif kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION) and depth < 2:
        yield from members(name + ".", value, kind, depth)
    elif kind.code == gdb.TYPE_CODE_ARRAY and kind.range()[1] >= 1 and value.address:
        yield from leaves(name + "[1]", value[1], depth + 1)


def members(prefix, value, kind, depth):
    named = [field for field in kind.fields() if field.name]
    # A choice that is the same in every run, and that favours bitfields.
    random.Random(prefix).shuffle(named)
    for field in sorted(named, key=lambda field: not field.bitsize)[:2]:
        yield from leaves(prefix + field.name, value[field], depth + 1)


def read(value):
    try:
        return OUT if value.is_optimized_out else int(value)
    except gdb.MemoryError:
        return "unreadable"
    except gdb.error:
        return OUT


def snapshot(pc):
    # Asked in an inlined frame, gdb 13 takes entry values from the wrong caller.
    values, frame = {}, gdb.newest_frame()
    while frame.type() == gdb.INLINE_FRAME:
        frame = frame.older()
    for name, symbol in in_scope(pc).items():
        try:
            values.update(leaves(name, symbol.value(frame)))
        except gdb.error as error:
            if "optimized out" in str(error):
                values[name] = OUT
    return values


class Watcher(gdb.Breakpoint):
    def __init__(self, pc):
        super().__init__(f"*{pc:#x}", internal=True)
        self.pc, self.seen = pc, []

    def stop(self):
        self.seen.append(snapshot(self.pc))
        return len(self.seen) == REQUEST["hits"]


def sample(base):
    """Addresses from the line tables of the units that hold the requested functions."""
    rows = set()
    for name in REQUEST["functions"]:
        symbol = gdb.lookup_global_symbol(name) or gdb.lookup_static_symbol(name)
        block = symbol and gdb.block_for_pc(int(symbol.value().address))
        if block:
            rows.update(row.pc for row in symbol.symtab.linetable() if row.line)
    rows = sorted(pc - base for pc in rows if gdb.block_for_pc(pc))
    return random.Random(REQUEST["seed"]).sample(rows, min(REQUEST["sites"], len(rows)))


def main():
    for command in (
        "set startup-with-shell off",
        "set breakpoint always-inserted on",
        "set may-call-functions off",  # to index a constant array, gdb would call malloc
        "unset environment",
        "break begin",
        "run",
    ):
        gdb.execute(command, to_string=True)
    with open(f"/proc/{gdb.selected_inferior().pid}/maps") as maps:
        base = next(int(line.split("-")[0], 16) for line in maps if REQUEST["library"] in line)
    addresses = REQUEST.get("addresses") or sample(base)
    watchers = {address: Watcher(base + address) for address in addresses}
    report = [
        {
            "address": address,
            "function": function_at(base + address),
            "scope": sorted(in_scope(base + address)),
            "hits": watchers[address].seen,
        }
        for address in addresses
    ]
    while gdb.selected_inferior().pid:
        gdb.execute("continue", to_string=True)
        for watcher in watchers.values():
            if len(watcher.seen) >= REQUEST["hits"] and watcher.is_valid():
                watcher.delete()
    with open(REQUEST["output"], "w") as output:
        json.dump(report, output)


main()
