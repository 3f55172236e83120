/* Calls target() with the arguments in a file, which outcomes.py writes. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct record {
	int8_t i8; uint8_t u8; int16_t i16; uint16_t u16;
	int32_t i32; uint32_t u32; int64_t i64; uint64_t u64;
	_Bool flag; int ibits : 5; unsigned ubits : 11;
	short codes[4];
	struct { int8_t low; uint64_t high; } inner;
	char tag[8];
	const char *name, *path;
	struct record *next;
};

static char *line;
static size_t room;

static int advance(void)
{
	ssize_t size = getline(&line, &room, stdin);
	if (size > 0)
		line[size - 1] = 0;
	return size > 0;
}

static uint64_t number(void) { advance(); return strtoull(line, NULL, 10); }

static char *text(void)
{
	if (!number())
		return NULL;
	advance();
	return strdup(line);
}

static struct record *record(void)
{
	if (!number())
		return NULL;
	struct record *r = malloc(sizeof *r);
	memset(r, 0x55, sizeof *r); /* so that nothing is right because its neighbour is 0 */
	r->i8 = number(), r->u8 = number(), r->i16 = number(), r->u16 = number();
	r->i32 = number(), r->u32 = number(), r->i64 = number(), r->u64 = number();
	r->flag = number(), r->ibits = number(), r->ubits = number();
	for (int i = 0; i < 4; i++)
		r->codes[i] = number();
	r->inner.low = number(), r->inner.high = number();
	char *tag = text();
	memcpy(r->tag, tag, strlen(tag) < 8 ? strlen(tag) + 1 : 8);
	r->name = text(), r->path = text(), r->next = record();
	return r;
}

__attribute__((noipa)) void target(struct record *r, long a, unsigned long b, int c,
				   unsigned char d, const char *s)
{
	asm volatile("" : : "r"(r), "r"(a), "r"(b), "r"(c), "r"(d), "r"(s) : "memory");
}

int main(int argc, char **argv)
{
	if (argc != 2 || !freopen(argv[1], "r", stdin))
		return 2;
	for (uint64_t calls = number(); calls; calls--) {
		struct record *r = record();
		uint64_t a = number(), b = number(), c = number(), d = number();
		target(r, a, b, c, d, text());
	}
}
