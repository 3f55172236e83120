"""Writes seeded random scripts, whose handler probes `target` of records.c.

`python -m tests.script.random_handlers SEED` prints one. Each statement has a line of its own, so
a run that ends early does so at the line at which CPython raises.
"""

import random
import sys
from contextlib import contextmanager

BOUNDS = {
    f"{'ui'[signed]}{bits}": (-signed << bits - 1, (1 << bits - signed) - 1)
    for bits in (8, 16, 32, 64)
    for signed in (1, 0)
} | {"flag": (0, 1), "ibits": (-16, 15), "ubits": (0, 2047)}
PARAMETERS = {"a": BOUNDS["i64"], "b": BOUNDS["u64"], "c": BOUNDS["i32"], "d": BOUNDS["u8"]}
EDGES = sorted(
    number
    for bits in (0, 6, 7, 8, 15, 16, 31, 32, 62, 63, 64)
    for number in {sign * (1 << bits) + off for sign in (1, -1) for off in (-1, 0, 1)}
    if -(1 << 63) <= number < 1 << 64
)
WORDS = ["", "a", "b", "ab", "abc", "ba", "/usr/li", "/usr/lib", "/usr/lib/", "/usr/lib/libc.so"]
WORDS += ["/usr/lib/libc.so.6", "lib", ".so", "aaaaaaaaab", "~ Z", "0123456789abcdef0123456"]
FOREIGN = ["é", "aé", "/usr/liß", "日本語", "/usr/lib/😀.so"]
CASTS = ["s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64"]
MAX_LOOPS = 8
_RING = ["+", "-", "*", "&", "|", "^"]  # these give the same low bits whether or not they wrap
_ORDERS = ["==", "!=", "<", "<=", ">", ">="]
_PRELUDE = """\
from bpfload.script import Counter, Hash, Histogram, Stats, cast, emit, on
LIMIT, SIZES, NAMES = 100, (3, -7, 1 << 40, 0), {1: "one", -2: "minus two", 64: ""}
numbers, names, pairs = Hash({1: 5}), Hash({"ab": "c"}), Hash({(0, True): (1, -1)})
sums, counts, totals = Hash({0: 0, 1: -1}), Counter(), Counter()
powers, steps, stats = Histogram(), Histogram(step=10), Stats()
shared, latest, bits = 0, 7, 0
"""
GLOBALS = ["shared", "latest", "bits"]


def script(seed, binary="./records"):
    return _Writer(seed).script(binary)


def calls(seed, count):
    """Give the arguments for so many calls. A struct is a dict."""
    r = random.Random(f"calls {seed}")

    def number(low, high):
        kind = r.random()
        if kind < edginess:
            return r.choice([n for n in EDGES if low <= n <= high])
        return r.randint(low, high) if kind > 0.93 else r.randint(max(low, -9), min(high, 12))

    def record(depth):
        found = {name: number(*limits) for name, limits in BOUNDS.items()}
        return found | {
            "flag": bool(found["flag"]),
            "codes": [number(*BOUNDS["i16"]) for _ in range(4)],
            "inner": {"low": number(*BOUNDS["i8"]), "high": number(*BOUNDS["u64"])},
            "tag": r.choice(WORDS)[:8],
            "name": r.choice(WORDS),
            "path": r.choice([*WORDS, *FOREIGN, *[None] * 4]),
            "next": record(depth + 1) if depth < 3 and r.random() < 0.8 else None,
        }

    found = []
    for _ in range(count):
        edginess = r.choice([0.1, 0.4, 0.8])
        numbers = {name: number(*limits) for name, limits in PARAMETERS.items()}
        found.append({"r": record(0), **numbers, "s": r.choice(WORDS)})
    return found


class _Writer:
    """The kinds of value are: number, text (of ASCII), maybe (any text, or None) and pair."""

    def __init__(self, seed):
        r = self.r = random.Random(seed)
        self.lines, self.indent, self.serial = [], 0, 0
        self.variables, self.functions, self.loops = {}, [], 0
        self.result = None  # the kind that the present function returns
        # Code without loops is compiled in another way, and a narrow script goes deeper.
        self.has = {name for name in ("loops", "text", "maps", "calls") if r.random() < 0.55}

    def script(self, binary):
        r = self.r
        for number in range(r.randint(1, 3) if "calls" in self.has else 0):
            self.result = r.choice(["number", "number", "pair", self.kind()])
            self.variables = {"x": "number", "y": "number", "t": "text"}
            with self.suite(f"def f{number}(r, t, x, y={self.constant()}):"):
                self.line(f"global {', '.join(GLOBALS)}")
                self.statements(r.randint(0, 2), 1)
                self.line(f"return {self.of_kind(self.result, 2)}")
            self.functions.append((f"f{number}", self.result))
        self.result, self.variables = None, dict.fromkeys(PARAMETERS, "number") | {"s": "text"}
        options = f"string_size={r.choice([24, 24, 32, 64, 256])}, max_loops={MAX_LOOPS}"
        self.line(f'@on("target", binary={str(binary)!r}, {options})')
        with self.suite("def handler(r, a, b, c, d, s):"):
            self.line(f"global {', '.join(GLOBALS)}")
            self.statements(r.randint(2, 7), 2)
            self.line(f"emit({', '.join(f'{name}={name}' for name in self.variables)})")
        return _PRELUDE + "".join(self.lines)

    def line(self, text):
        self.lines.append("    " * self.indent + text + "\n")

    @contextmanager
    def suite(self, head, **variables):
        """Now and then a variable stays known afterwards, though it may be unbound."""
        self.line(head)
        before, self.indent = dict(self.variables), self.indent + 1
        self.variables |= variables
        yield
        self.indent -= 1
        self.variables = self.variables if self.r.random() < 0.1 else before

    def pick(self, *choices):
        """Each choice is a weight, the features that it needs, and what writes it."""
        fitting = [each for each in choices if self.has.issuperset(each[1].split())]
        return self.r.choices(fitting, [each[0] for each in fitting])[0][2]()

    def kind(self):
        kinds = ["number"] * 4 + ["pair"] + ["text", "text", "maybe"] * ("text" in self.has)
        return self.r.choice(kinds)

    def fresh(self):
        self.serial += 1
        return f"v{self.serial}"

    def named(self, kind):
        return [name for name, its in self.variables.items() if its == kind]

    def target(self, kind):
        known = self.named(kind)
        return self.r.choice(known) if known and self.r.random() < 0.6 else self.fresh()

    def of_kind(self, kind, depth):
        return getattr(self, kind)(depth)

    def statements(self, count, depth):
        for _ in range(count):
            self.pick(
                (5, "", self.assignment),
                (3, "", self.update),
                (1, "", self.unpacking),
                (3, "", self.output),
                (0.5, "", lambda: self.line("r = r.next or r")),
                (0.3, "", lambda: self.line(f"assert {self.test(1)} or r.u8 != 3")),
                (5, "maps", self.change),
                (3 * bool(depth), "", lambda: self.branches(depth - 1)),
                (4 * bool(depth), "loops", lambda: self.loop(depth - 1)),
                (3 * bool(self.loops) + 0.3, "", self.jump),
            )

    def assignment(self):
        name = self.target(kind := self.kind())
        self.line(f"{name} = {self.of_kind(kind, 3)}")
        self.variables[name] = kind

    def update(self):
        symbol, right = self.operator(2)
        self.line(f"{self.r.choice(self.named('number'))} {symbol}= {right}")

    def unpacking(self):
        x, y, z = (self.target("number") for _ in range(3))
        self.line(self.pick(
            (2, "", lambda: f"{x}, {y} = {self.pair(2)}"),
            (1, "", lambda: f"{x} = {y} = {self.number(2)}"),
            (1, "", lambda: f"{x}, ({y}, {z}) = {self.number(1)}, {self.pair(1)}"),
        ))  # fmt: skip
        self.variables |= {x: "number", y: "number"}

    def output(self):
        r = self.r

        def field():
            digits = r.choice(["d", "x", "#x", "+d", "08d", ",d", "#b", ">22d", "_x", "o", ".1f"])
            return self.pick(
                (4, "", lambda: f"{{{self.number(2)}:{digits}}}"),
                (1, "", lambda: f"{{{self.number(1)}}}"),
                (1, "", lambda: f"{{{self.live()} / {r.choice([3, 1000])}:.2f}}"),
                (1, "", lambda: f"{{{self.live()}:{{r.u8 & 15}}d}}"),
                (2, "", lambda: f"{{{self.truth(2)}}}"),
                (2, "text", lambda: f"{{{self.text(2)}{r.choice([':<9', ':^20', ':.3', '!r'])}}}"),
                (1, "text", lambda: f"{{{self.maybe(2)}}}"),
            )

        self.line(self.pick(
            (3, "", lambda: f'print(f"{" ".join(field() for _ in range(r.randint(1, 3)))}")'),
            (1, "", lambda: f"print({self.truth(2)}, hex({self.number(2)}), sep='|')"),
            (3, "", lambda: f"emit(value={self.of_kind(self.kind(), 3)})"),
        ))  # fmt: skip

    def change(self):
        r, number, key = self.r, self.number, self.key
        sign, bitwise = r.choice("++-"), r.choice("|&^")
        self.line(self.pick(
            (3, "", lambda: f"numbers[{key()}] = {number(2)}"),
            (1, "", lambda: f"numbers[{key()}] {bitwise}= {number(1)}"),
            (1, "", lambda: f"if (k := {key()}) in numbers: del numbers[k]"),
            (0.3, "", lambda: f"del numbers[{key()}]"),
            (2, "", lambda: f"pairs[{key()}, r.flag] = {self.pair(1)}"),
            (2, "", lambda: f"sums[{self.live()} % 3] {sign}= {self.amount()}"),
            (3, "", lambda: f"counts[{key()}] {sign}= {self.amount()}"),
            (1, "", lambda: f"counts[{key()}] = {self.amount()}"),
            (0.5, "", lambda: f"del counts[{key()}]"),
            (2, "text", lambda: f"totals[{self.text(1)}, {key()}] += {self.amount()}"),
            (2, "text", lambda: f"names[{self.text(1)}] = {self.text(1)}"),
            (1, "", lambda: f"powers.add(cast('s64', {number(2)}))"),
            (1, "", lambda: f"steps[{key()}].add(cast('s64', {number(1)}))"),
            (1, "loops", lambda: f"stats.add(cast('s64', {number(2)}))"),
            (2, "", lambda: f"shared {sign}= {self.amount()}"),
            (1, "", lambda: f"bits = {number(2)} & {(1 << 64) - 1:#x}"),
            (1, "", lambda: f"latest = cast('s64', {number(2)})"),
        ))  # fmt: skip

    def branches(self, depth):
        r = self.r
        for word in ["if", *["elif"] * r.choice([0, 0, 1, 2])]:
            with self.suite(f"{word} {self.test(2)}:"):
                self.statements(r.randint(1, 2), depth)
        self.otherwise(0.5, depth)

    def otherwise(self, chance, depth):
        if self.r.random() < chance:
            with self.suite("else:"):
                self.statements(1, depth)

    def jump(self):
        leaving = f"return {self.of_kind(self.result, 1)}" if self.result else "return"
        words = [leaving, *["break", "continue"] * 2 * bool(self.loops)]
        self.line(f"if {self.test(1)}: {self.r.choice(words)}")

    def loop(self, depth):
        """No loop makes more than MAX_LOOPS passes."""
        r, x, n, number = self.r, self.target("number"), self.fresh(), self.number
        step, most, numbers = r.choice([1, 1, 2, 7, -1, -3]), r.randint(1, 4), {x: "number"}
        before, head, first, variables = self.pick(
            (2, "", lambda: ("", f"for {x} in range({r.randint(0, 4)}):", "", numbers)),
            (2, "", lambda: ("", f"for {x} in range({number(1)} % 5):", "", numbers)),
            (3, "", lambda: (
                "", f"for {n}, {x} in enumerate(range({number(1)}, {number(1)}, {step})):",
                f"if {n} == {most}: break", numbers)),
            (1, "", lambda: ("", f"for {x} in r.codes:", "", numbers)),
            (1, "", lambda: ("", f"for {x} in {self.pair(1)}:", "", numbers)),
            (1, "", lambda: ("", f"for {x}, {n} in ((1, 2), (-3, 4)):", "", numbers)),
            (1, "text", lambda: ("", f"for {n} in ('ab', {self.text(1)}):", "", {n: "text"})),
            (2, "", lambda: (
                f"{n} = 0", f"while {n} < {most} and {self.test(1)}:", f"{n} += 1", {})),
            (1, "", lambda: (f"{n} = 0", "while True:", f"if ({n} := {n}+1) > {most}: break", {})),
            (1, "", lambda: (
                f"{n} = r", f"while {n}:", f"{x}, {n} = {n}.i32, {n}.next", numbers)),
        )  # fmt: skip
        if before:
            self.line(before)
        with self.suite(head, **variables):
            if first:
                self.line(first)
            self.loops += 1
            self.statements(r.randint(1, 3), depth)
            self.loops -= 1
        self.otherwise(0.3, 0)

    def constant(self):
        r = self.r
        return f"({r.choice(EDGES) if r.random() < 0.3 else r.randint(-4, 12)})"

    def live(self):
        """Give a number that is no constant."""
        r = self.r
        return self.pick(
            (6, "", lambda: f"r.{r.choice([*BOUNDS, 'i64', 'u64'])}"),
            (
                6,
                "",
                lambda: r.choice([n for n in self.named("number") if len(n) == 1 and n != "y"]),
            ),
            (1, "", lambda: f"r.codes[{r.randint(-4, 3)}]"),
            (1, "", lambda: f"r.inner.{r.choice(['low', 'high'])}"),
            (0.3, "", lambda: f"(r.next.{r.choice([*BOUNDS])} + 0)"),
            (1, "maps", lambda: r.choice(GLOBALS)),
        )

    def key(self):
        return self.r.choice([f"{self.live()} % 3", f"+{self.live()}", str(self.r.randint(0, 2))])

    def amount(self):
        return f"cast('{self.r.choice(CASTS[:6])}', {self.number(2)})"

    def operator(self, depth):
        """Give one, and its right operand."""
        r = self.r
        symbol = r.choice([*_RING, "+", "-", "//", "//", "%", "%", "<<", ">>", ">>"])
        if symbol in ("<<", ">>"):
            counts = [str(r.choice([0, 1, 3, 8, 31, 32, 63, 64, 70])), f"({self.live()} & 7)"]
            return symbol, r.choice([*counts, f"({self.live()} % 67)", self.number(0)])
        right = self.number(depth)
        return symbol, f"({right} or 3)" if symbol in ("//", "%") and r.random() < 0.7 else right

    def wrapping(self, depth):
        if not depth:
            return self.live() if self.r.random() < 0.7 else f"({self.number(1)} | r.flag)"
        left, right = self.wrapping(depth - 1), self.wrapping(self.r.randrange(depth))
        return f"({self.r.choice(['', '', '-', '~'])}{left} {self.r.choice(_RING)} {right})"

    def common(self, kind, depth):
        """The choices that every kind has."""
        r, known = self.r, self.named(kind)
        functions = [name for name, result in self.functions if result == kind]

        def same():
            return self.of_kind(kind, depth - 1)

        def call():
            rest = r.choice(["", "", ", {}", ", y={}"]).format(self.number(0))
            first = f"{r.choice(['r', 'r', 'r.next or r'])}, {self.text(0)}, {self.live()}"
            return f"{r.choice(functions)}({first} ^ {self.number(depth - 1)}{rest})"

        return (
            (4 * bool(known), "", lambda: r.choice(known)),
            (2 * (depth > 0), "", lambda: f"({same()} if {self.test(depth - 1)} else {same()})"),
            (2 * (depth > 0), "", lambda: f"({same()} {r.choice(['and', 'or'])} {same()})"),
            (4 * bool(depth > 0 and functions), "", call),
        )

    def number(self, depth):
        r = self.r
        if depth <= 0:
            known = self.named("number")
            return r.choice([self.live(), self.live(), r.choice(known), self.constant()])

        def inner():
            return self.number(r.randrange(depth))

        def varying():
            return (
                self.live() if r.random() < 0.6 else f"({inner()} {r.choice('+-^')} {self.live()})"
            )

        def operation():
            symbol, right = self.operator(depth - 1)
            if symbol in ("<<", ">>") or r.random() < 0.7:
                return f"({varying()} {symbol} {right})"
            return f"({inner()} {symbol} {varying()})"

        mask, extreme = r.choice([0xFF, 0xFFFF_FFFF, (1 << 64) - 1]), r.choice(["min", "max"])
        return self.pick(
            *self.common("number", depth),
            (14, "", operation),
            (2, "", lambda: f"({r.choice('-~+')}{varying()})"),
            (2, "", lambda: f"({self.wrapping(min(depth, 2))} & {mask:#x})"),
            (0.5, "", lambda: f"({varying()} ** {r.randint(0, 3)})"),
            (0.3, "", lambda: f"(2 ** ({self.live()} & 63))"),
            (2, "", lambda: f"{extreme}({', '.join(inner() for _ in range(r.randint(2, 3)))})"),
            (0.5, "", lambda: f"{extreme}({self.pair(depth - 1)})"),
            (1.5, "", lambda: f"{r.choice(['abs', 'abs', 'int'])}({inner()})"),
            (2, "", lambda: f"cast('{r.choice(CASTS)}', {inner()})"),
            (2, "", lambda: self.truth(depth - 1)),
            (0.5, "", lambda: f"({r.choice(self.named('number'))} := {varying()})"),
            (1, "", lambda: f"{self.pair(depth - 1)}[{r.choice(['0', '1', '-1', 'r.flag'])}]"),
            (1, "", lambda: f"(r.codes[{varying()} % {r.choice([4, -4, 5, -6])}] + 0)"),
            (0.5, "", lambda: f"SIZES[{varying()} % {r.choice([4, -4, 5])}]"),
            (0.3, "", lambda: r.choice(["LIMIT", "len(r.codes)", "len(SIZES)"])),
            (3, "text loops", lambda: f"len({self.subject(depth - 1)})"),
            (1, "text", lambda: f"ord(({self.text(depth - 1)} or r.tag or 'x')[0])"),
            (0.5, "maps", lambda: f"numbers[{self.key()}]"),
            (1.5, "maps", lambda: f"numbers.{r.choice(['get', 'pop'])}({self.key()}, {inner()})"),
            (0.5, "maps", lambda: f"numbers.setdefault({self.key()}, {inner()})"),
            (0.5, "maps", lambda: f"(sums.get({self.key()}) or {inner()})"),
            (1, "maps", lambda: f"counts[{self.key()}]"),
        )

    def pair(self, depth):
        return self.pick(
            *self.common("pair", depth),
            (5, "", lambda: f"({self.number(depth - 1)}, {self.number(depth - 1)})"),
            (1, "", lambda: f"divmod({self.number(depth - 1)}, {self.live()} or 7)"),
            (0.5 * (depth > 0), "", lambda: f"{self.pair(depth - 1)}[::-1]"),
            (1, "maps", lambda: f"pairs.get(({self.key()}, True), (0, {self.live()}))"),
        )

    def text(self, depth):
        r = self.r

        def limit():
            return r.choice(["", "", 0, 1, 2, 5, 7, 8, 9, 16, 23, 40])

        return self.pick(
            *self.common("text", depth),
            (4, "", lambda: r.choice(["r.name", "r.tag"])),
            (2, "", lambda: repr(r.choice(WORDS))),
            (3 * (depth > 0), "", lambda: f"{self.text(depth - 1)}[{limit()}:{limit()}]"),
            (0.5, "", lambda: f"(r.name or r.tag)[{r.choice([0, 1, 8, 'r.u8 & 3', 'r.u64'])}]"),
            (0.5, "loops", lambda: f"(r.name or 'xyz')[{r.choice([-1, -3, 'r.i8'])}]"),
            (0.5, "", lambda: f"NAMES.get({self.live()}, 'other')"),
            (1, "maps", lambda: f"names.{r.choice(['get', 'pop'])}({self.text(0)}, 'none')"),
        )

    def maybe(self, depth):
        return self.pick(
            *self.common("maybe", depth),
            (5, "", lambda: "r.path"),
            (2, "", lambda: self.text(depth)),
            (1, "", lambda: f"({self.r.choice([*FOREIGN, None])!r} if r.flag else r.path)"),
            (1, "maps", lambda: f"names.get({self.text(0)})"),
        )

    def subject(self, depth):
        """Give text of any letters, which is seldom None."""
        return self.pick(
            (3, "", lambda: self.text(depth)),
            (2, "", lambda: f"({self.maybe(depth)} or r.name)"),
            (0.3, "", lambda: "r.path"),
        )

    def truth(self, depth):
        """Give a bool."""
        r = self.r
        order, within, part = (
            r.choice(_ORDERS),
            r.choice(["in", "not in"]),
            r.choice(WORDS + FOREIGN),
        )
        equality, identity = r.choice(_ORDERS[:2]), r.choice(["is", "is not"])

        def number():
            return self.number(depth - 1)

        def subject():
            return self.subject(depth - 1)

        constants = r.choice(["range(-2, 5)", "SIZES", "NAMES"])
        return "({})".format(self.pick(
            (8, "", lambda: f"{number()} {order} {number()}"),
            (2, "", lambda: f"{number()} {order} {number()} {r.choice(_ORDERS)} {number()}"),
            (1, "", lambda: f"{self.pair(depth - 1)} {order} {self.pair(depth - 1)}"),
            (1, "", lambda: f"{number()} {within} ({number()}, {number()}, 3)"),
            (0.5, "", lambda: f"{number()} {within} {constants}"),
            (0.5, "", lambda: f"r.next {identity} None"),
            (2 * (depth > 0), "", lambda: f"{r.choice(['not ', 'bool'])}({self.test(depth - 1)})"),
            (4, "text", lambda: f"{subject()} {order} {subject()}"),
            (2, "text", lambda: f"{self.maybe(depth - 1)} {equality} {self.maybe(depth - 1)}"),
            (1, "text", lambda: f"{self.maybe(depth - 1)} {identity} None"),
            (1, "text", lambda: f"{self.maybe(depth - 1)} {within} ({part!r}, None, r.tag)"),
            (2, "text", lambda: f"{subject()}.startswith({subject()})"),
            (1, "text", lambda: f"{subject()}.startswith(({part!r}, 'b'))"),
            (2, "text loops", lambda: f"{subject()}.endswith({part!r})"),
            (2, "text loops", lambda: f"{part!r} {within} {subject()}"),
            (2, "maps", lambda: f"({self.key()}) {within} {r.choice(['numbers', 'counts'])}"),
            (1, "maps text", lambda: f"{self.text(0)} {within} names"),
        ))  # fmt: skip

    def test(self, depth):
        def inner():
            return self.test(depth - 1)

        return self.pick(
            (6, "", lambda: self.truth(depth)),
            (2, "", lambda: self.of_kind(self.kind(), depth)),
            (3 * (depth > 0), "", lambda: f"({inner()} {self.r.choice(['and', 'or'])} {inner()})"),
            (1 * (depth > 0), "", lambda: f"({inner()} and not {inner()} or {inner()})"),
        )


if __name__ == "__main__":
    print(script(int(sys.argv[1])), end="")
