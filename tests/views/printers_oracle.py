"""Runs inside gdb: reports what libstdc++'s pretty-printers show on entry to each function.

It picks the parameters and the members of `this` that have one. Nothing here knows of bpfload.
"""

import json
import os
import re
import sys

import gdb

REQUEST = json.loads(os.environ["ORACLE"])
VIEWED = re.compile(r"std::(__cxx11::basic_string|vector|unique_ptr|shared_ptr|pair)<")


def bare(type_):
    type_ = type_.strip_typedefs()
    is_reference = type_.code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF)
    return bare(type_.target()) if is_reference else type_.unqualified()


def is_viewed(type_):
    return bool(VIEWED.match(bare(type_).tag or ""))


def printed(value):
    """A struct without a printer is None, and is not compared."""
    if value.type.strip_typedefs().code != bare(value.type).code:
        value = value.referenced_value()
    printer, type_ = gdb.default_visualizer(value), bare(value.type)
    if not is_viewed(type_):
        is_number = type_.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_BOOL)
        return int(value) if is_number else None
    if printer is None:
        return {name: printed(value[name]) for name in ("first", "second")}
    if "basic_string" in type_.tag.partition("<")[0]:
        text = printer.to_string()
        return text.value().string(length=text.length)
    children = [child for _, child in printer.children()]
    if "_ptr<" in type_.tag[:16]:
        return int(children[0])
    return [int(child) if isinstance(child, bool) else printed(child) for child in children]


def expressions(function):
    for symbol in gdb.block_for_pc(int(function.value().address)):
        if symbol.is_argument and is_viewed(symbol.type):
            yield symbol.name
        elif symbol.name == "this":
            fields = bare(symbol.type.target()).fields()
            own = (f for f in fields if hasattr(f, "bitpos") and not f.is_base_class)
            yield from (f"this->{field.name}" for field in own if is_viewed(field.type))


class Watcher(gdb.Breakpoint):
    def __init__(self, address, wanted):
        super().__init__(f"*{address:#x}", internal=True)
        self.silent = True
        self.wanted, self.seen = wanted, []

    def stop(self):
        self.seen.append([printed(gdb.parse_and_eval(each)) for each in self.wanted])
        return len(self.seen) == REQUEST["hits"]


def main():
    sys.path.insert(0, "/usr/share/gcc/python")
    from libstdcxx.v6 import register_libstdcxx_printers

    register_libstdcxx_printers(None)
    gdb.execute("set startup-with-shell off")
    gdb.execute("set breakpoint always-inserted on")
    gdb.execute("starti", to_string=True)
    watchers = {}
    for address in REQUEST["functions"]:
        block = gdb.block_for_pc(address)
        if block and block.function and (wanted := list(expressions(block.function))):
            body = gdb.find_pc_line(address).last + 1  # past the prologue
            watchers[body] = Watcher(body, wanted)
    while gdb.selected_inferior().pid:
        gdb.execute("continue", to_string=True)
        for watcher in watchers.values():
            if len(watcher.seen) == REQUEST["hits"] and watcher.is_valid():
                watcher.delete()
    seen = {at: (each.wanted, each.seen) for at, each in watchers.items() if each.seen}
    with open(REQUEST["output"], "w") as output:
        json.dump(seen, output)


main()
