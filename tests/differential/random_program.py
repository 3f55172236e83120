"""Writes random C programs of small functions that call each other and assign to everything.

Built with -DORACLE, one prints ["DEFINITION", VALUE, ...] wherever that probe must fire.
"""

import random

TYPES = (*["int"] * 3, "long", "long", "unsigned", "unsigned long", "short", "signed char")
INLINED, APART = "static inline __attribute__((always_inline))", "__attribute__((noinline))"
HEAD = """#include <stdio.h>
volatile long total;
volatile int input[8] = {3, -5, 0, 100000, -77, 1, 12, -2000000000};
__attribute__((noinline)) void sink(long v) { total += v; __asm__ volatile("" ::: "memory"); }
#ifdef ORACLE
#define SAY(...) printf(__VA_ARGS__);
#else
#define SAY(...)
#endif"""


class Program:
    """For -fwrapv. `scope` is always the type of each variable, by name."""

    def __init__(self, seed):
        self.random, self.lines, self.functions = random.Random(seed), HEAD.splitlines(), {}
        for number in range(7):
            kinds = [INLINED, INLINED, "static", f"static {APART}"] if number < 5 else [APART]
            self.function(f"f{number}", self.pick(kinds), 1 + (number > 1))
        self.lines.append("int main(void) { for (int k = 0; k < input[0]; k++) {")
        for name, count in self.functions.items():
            inputs = (f"input[k + {self.random.randrange(8)} & 7]" for _ in range(count))
            self.lines.append(f"sink({name}({', '.join(self.pick([i, i, '5']) for i in inputs)}));")
        self.text = "\n".join([*self.lines, "} }", ""])

    def pick(self, choices):
        return self.random.choice(list(choices))

    def function(self, name, kind, depth):
        scope = {f"p{n}": self.pick(TYPES) for n in range(self.random.randint(1, 4))}
        declared = ", ".join(f"{type_} {variable}" for variable, type_ in scope.items())
        self.lines += [f"{kind} long {name}({declared})", "{ " + say(name, scope)]
        inner = self.block(scope, depth)
        self.lines += [f"total = {self.value(inner, 1)};", f"return {self.value(inner, 1)};", "}"]
        self.functions[name] = len(scope)

    def block(self, outer, depth):
        scope = dict(outer)
        kinds = [self.declare] * 3 + [self.assign] * 4 + [self.call] * 3 * bool(self.functions)
        for _ in range(self.random.randint(1, 4)):
            self.pick(kinds + [self.branch, self.branch, self.loop] * bool(depth))(scope, depth)
        return scope

    def declare(self, scope, depth, value=None):
        name, type_ = f"v{len(self.lines)}", self.pick(TYPES)
        self.lines.append(f"{type_} {name} = {value or self.value(scope)};")
        scope[name] = type_

    def call(self, scope, depth):
        name = self.pick(self.functions)
        arguments = ", ".join(self.value(scope) for _ in range(self.functions[name]))
        self.declare(scope, depth, f"{name}({arguments})")

    def assign(self, scope, depth):
        target = self.pick(name for name in scope if name[0] != "i")
        forms = [f"{target} {self.pick(['=', '+=', '^='])} %s;"] * 2 + ["sink(%s);", "total = %s;"]
        here = say(f"source.c:{len(self.lines) + 1}", scope)
        self.lines.append(f"{here} {self.pick(forms) % self.value(scope)}")

    def branch(self, scope, depth):
        self.lines.append(f"if ({self.value(scope, 1)} > {self.random.randint(-3, 5)}) {{")
        self.block(scope, depth - 1)
        if self.pick([False, True]):
            self.lines.append("} else {")
            self.block(scope, depth - 1)
        self.lines.append("}")

    def loop(self, scope, depth):
        name = f"i{len(self.lines)}"
        limit = self.pick(["2", "3", "input[0]", f"({self.pick(scope)} & 3)"])
        self.lines.append(f"for (int {name} = 0; {name} < {limit}; {name}++) {{")
        self.block(scope | {name: "int"}, depth - 1)
        self.lines.append("}")

    def value(self, scope, depth=2):
        leaf = self.pick([self.pick(scope)] * 5 + [str(self.random.randint(-9, 99))])
        if not depth:
            return leaf
        inner = self.value(scope, depth - 1)
        scaled = f"({inner} {self.pick(['/', '%', '>>', '<<'])} {self.pick([1, 2, 3, 5, 7])})"
        combined = f"({inner} {self.pick([*'++--*&|^<', '=='])} {leaf})"
        others = [f"input[{self.random.randrange(8)}]", f"({self.pick(TYPES)}){inner}"]
        return self.pick([leaf] * 3 + [scaled] * 3 + [combined] * 4 + others)


def say(point, scope):
    formats = "".join(", %lu" if type_ == "unsigned long" else ", %ld" for type_ in scope.values())
    values = ", ".join(f"(long){name}" for name in scope)
    return rf'SAY("[\"{point} {" ".join(scope)}\"{formats}]\n", {values})'
