"""Random C expressions that have a defined value, given -fwrapv, and a program that prints them."""

import random

ROWS = 6
INTEGERS = (
    "char", "signed char", "unsigned char", "short", "unsigned short", "int", "unsigned", "long",
    "unsigned long", "long long", "unsigned long long", "_Bool", "enum colour", "enum slope",
    "word_t",
)  # fmt: skip
BITFIELDS = (
    "int b0 : 5",
    "unsigned b1 : 3",
    "unsigned b2 : 31",
    "unsigned b3 : 32",
    "long b4 : 20",
)
LITERALS = (
    "0", "1", "7", "-1", "010", "0x80", "65536", "2147483647", "2147483648", "0x80000000",
    "0xffffffff", "3u", "5l", "9UL", "0x8000000000000000", "'a'", r"'\xff'",
)  # fmt: skip
EDGES = (0, 1, -1, 0x7F, 0x80, 0x8000, 0x7FFFFFFF, 1 << 31, (1 << 63) - 1, 1 << 63, -4095)

PROGRAM = r"""
#include <stddef.h>
#include <stdio.h>
#define container_of(p, type, member) ((type *)((char *)(p) - offsetof(type, member)))
enum colour { RED, GREEN };
enum slope { DOWN = -1, UP = 1 };
typedef unsigned short word_t;
struct pair { short low; long high; };
struct values {
    MEMBERS int ints[4]; struct pair pairs[4], *pair; int *cursor; struct values *next;
};
struct values rows[] = { INITIAL };
__attribute__((noipa)) void look(struct values *v, short narrow, unsigned wide) {}
#define SHOW(e) printf(" %lu,%zu,%d", (unsigned long)(e), sizeof(+(e)), (__typeof__(+(e)))-1 < 0)
int main(void)
{
    printf("C %lu ", (unsigned long)rows);
    for (size_t at = 0; at < sizeof rows; at++)
        printf("%02x", ((unsigned char *)rows)[at]);
    for (struct values *v = rows; v < rows + sizeof rows / sizeof *rows; v++) {
        short narrow = v->m7;
        unsigned wide = v->m8;
        printf("\nC %lu,%d,%u", (unsigned long)v, narrow, wide);
        SHOWN
        look(v, narrow, wide);
    }
    puts("");
}
"""


class Expressions:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def program(self, expressions):
        members = [f"{type_} m{n}" for n, type_ in enumerate(INTEGERS)] + [*BITFIELDS]
        rows = []
        for row in range(ROWS):
            numbers = [self._datum() for _ in range(len(members) + 4 + 8)]
            pointers = f"rows[{row}].pairs + 2, rows[{row}].ints + 1, rows + {(row + 1) % ROWS}"
            rows.append("{" + ", ".join([*numbers, pointers]) + "}")
        return (
            PROGRAM.replace("MEMBERS", "".join(f"{member}; " for member in members))
            .replace("INITIAL", ",\n".join(rows))
            .replace("SHOWN", "\n".join(f"SHOW({expression});" for expression in expressions))
        )

    def number(self, depth):
        pick = self.random.choice
        if depth <= 0:
            return pick([
                pick(LITERALS),
                pick(["narrow", "wide"]),
                f"v->b{self.random.randrange(len(BITFIELDS))}",
                *[f"v->m{self.random.randrange(len(INTEGERS))}"] * 3,
            ])  # fmt: skip
        a, b, c = (self.number(depth - self.random.choice((1, 1, 2, 3))) for _ in range(3))
        return pick([
            *[f"({a} {pick('+-*&|^')} {b})"] * 4,
            *[f"({a} {pick(['==', '!=', '<', '<=', '>', '>='])} {b})"] * 2,
            f"({a} {pick(['&&', '||'])} {b})",
            f"({a} {pick('+-')} {b} * {c})",
            f"({a} {pick('/%')} (({b} & 0x7e) + 1))",
            f"({a} {pick('/%')} (-2 - ({b} & 0x7e)))",
            f"({a} {pick(['<<', '>>'])} ({b} & 31))",
            f"((long){a} {pick(['<<', '>>'])} {self.random.randrange(64)})",
            f"({pick('-~!+')} {a})",
            *[f"(({pick(INTEGERS)}){a})"] * 2,
            f"({a} ? {b} : {c})",
            f"sizeof({a} + {b})",
            f"sizeof({pick([*INTEGERS, 'struct pair', 'int[3]', 'v->pairs', '*v'])})",
            f"v->ints[{a} & 3]",
            f"v->next->pairs[{a} & 3].low",
            f"v->cursor[(int)({a} & 3) - 1]",
            f"{self._pair(a)}->{pick(['low', 'high'])}",
            f"({self._pair(a)} {pick(['-', '<', '==', '>='])} {self._pair(b)})",
            f"((char *){self._pair(a)} - (char *)v)",
            f"(unsigned long)(v->cursor + {a})",
            f"(*(unsigned char *)&v->next->m{self.random.randrange(len(INTEGERS))})",
            f"container_of(&{self._pair(a)}->high, struct pair, high)->low",
        ])  # fmt: skip

    def _pair(self, number):
        return self.random.choice([
            f"(v->pairs + ({number} & 3))",
            f"(&v->pairs[{number} & 3])",
            f"(v->pair - ({number} & 1))",
            f"({number} ? v->pair : v->pairs)",
        ])  # fmt: skip

    def _datum(self):
        value = self.random.choice([self.random.choice(EDGES), self.random.getrandbits(64)])
        return f"{value % 2**64}UL"
