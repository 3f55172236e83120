/*
 * Every kind of argument, and the values that a probe must see. Before each hit it prints
 * ["DEFINITION", VALUE, ...]. The values grow from a seed that the compiler cannot know.
 */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define EXPECT(definition, format, ...) printf("[\"%s\", " format "]\n", definition, __VA_ARGS__)
#define EXPECT_LINE(line, arguments, format, ...) \
	printf("[\"matrix.c:%d %s\", " format "]\n", line, arguments, __VA_ARGS__)
#define NOINLINE __attribute__((noinline))
#define KEPT __attribute__((noinline, used))
#define INLINE static inline __attribute__((always_inline))
#define ESCAPE(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

enum colour { RED = -1, GREEN = 2, BLUE = 300 };
struct pair { long lo, hi; };
struct small { short a; signed char b; int c; };
struct big { long first, middle[3], last; };
struct point { int x, y; };
struct __attribute__((packed)) tight { unsigned char low : 3; long long wide : 63; };

struct request {
	int id;
	signed char tiny;
	unsigned short port;
	int signed_bits : 5;
	unsigned unsigned_bits : 11;
	long long across : 40;
	union { long whole; struct { int half, other_half; }; };
	struct point points[3];
	short grid[2][3];
	enum colour colour;
	double ratio;
	float share;
	char name[8];
	const char *path;
	struct request *next;
	struct tight tight;
};

volatile long seed = 7, total;
long global_count;
static struct point file_origin;

KEPT void sink(long value) { total += value; ESCAPE(0); }

KEPT void scalars(signed char c, short s, int i, long l, unsigned u, bool b)
{
	sink(c + s + i + l + u + b);
}

KEPT void stacked(long a, long b, long c, long d, long e, long f, long g, long h, int ninth, short tenth)
{
	sink(a + b + c + d + e + f + g + h);
	sink(ninth + tenth);
}

KEPT void members(struct request *r)
{
	sink(r->id);
}

KEPT void by_value(struct pair p, struct small s, struct big b)
{
	sink(p.lo + s.a + s.b + b.first);
	sink(p.hi + s.c + b.last);
}

KEPT void after_floats(double d, int n, float f, struct point at)
{
	sink(d + n + f + at.x + at.y);
}

KEPT void addressed(int n, struct pair p)
{
	ESCAPE(&n);
	ESCAPE(&p);
	sink(n + p.lo);
}

KEPT void changed_at_once(int n)
{
	n += 100;
	sink(n);
}

KEPT void globals(void)
{
	static int calls;

	sink(global_count + file_origin.y + calls++);
}

static NOINLINE void cloned(int constant, const struct point *at, long variable)
{
	for (int i = 0; i < constant; i++)
		sink(at->y + variable);
}

INLINE void inlined(struct request *r, int delta)
{
	sink(r->id);
	sink(delta);
}

KEPT void three_callers(struct request *r, int n)
{
	inlined(r, -5);
	inlined(r->next, n * 3 + 1);
	inlined(r + 1, -n);
}

INLINE void through_pointer(const struct point *at)
{
	sink(at->x);
	sink(at->y);
}

KEPT void implicit(int n)
{
	struct point local = {n, -n};

	through_pointer(&local);
}

INLINE void spilled(int n)
{
	ESCAPE(&n);
	sink(n);
}

KEPT void spilling(int n)
{
	sink(0);
	spilled(n - 1);
}

INLINE void unrolled(long step)
{
	total += step;
}

KEPT void unrolling(long n)
{
	for (int i = 0; i < 3; i++)
		unrolled(n + i);
}

enum { LOCALS_LINE = __LINE__ + 11 };
KEPT void locals(int n, long gone)
{
	long doubled = 2L * n;
	int divided = n / 3 + (n >> 1);
	int table[4] = {n, n + 1, n + 2, n + 3};

	ESCAPE(table);
	sink(gone);
	for (int i = 0; i < 2; i++) {
		int n = 1000 + i;
		sink(doubled + divided + table[i] + n);
	}
}

KEPT void looping(int count)
{
	do
		sink(count);
	while (--count > 0);
}

static int split(int n)
{
	if (__builtin_expect(n > 0, 1))
		return n;
	for (int i = 0; i < 3; i++) {
		sink(n), sink(i), sink(n * i), sink(n - i), sink(n ^ i), sink(n | i);
		sink(total), sink(total * n), sink(total - n), sink(total ^ i), sink(total | i);
	}
	return total;
}

KEPT int returns_int(int n) { sink(n); return -n; }
KEPT struct pair returns_pair(long n) { sink(n); return (struct pair){n, -n}; }
KEPT struct big returns_big(long n) { sink(n); return (struct big){n, {0}, -n}; }
KEPT struct request *returns_pointer(struct request *r) { sink(0); return r->next; }

static void fill(struct request *r, int n)
{
	*r = (struct request){
		.id = -n, .tiny = -n - 1, .port = 65000 + n, .signed_bits = -3, .unsigned_bits = 2000 + n,
		.across = -n * 10000000000LL, .points = {{1, 2}, {3, 4}, {n, -n}}, .colour = RED,
		.grid = {{1, 2, 3}, {4, -n, 6}}, .ratio = n + 0.5, .share = n + 0.25f, .path = "/a path",
		.tight = {5, -n * 100000000000000000LL},
	};
	r->half = -n;
	r->other_half = n;
	memcpy(r->name, "no NUL..", 8);
}

static NOINLINE void run(int n)
{
	struct request all[3], *r = all;
	struct pair p = {n * 1000L, -n * 1000L};
	struct point at = {n, n + 50};
	struct big b = {n + 1, {n + 2, n + 3, n + 4}, -n - 5};

	for (int i = 0; i < 3; i++)
		fill(&all[i], n + i);
	r->next = &all[2];

	EXPECT("scalars c s i l u b", "%d, %d, %d, %ld, %u, true", -n, -n * 99, -n * 9999, -n * 9999999999L, -(unsigned)n);
	EXPECT("scalars a=i:u8 b=u:s32 c=l:b4@4/64", "%d, %d, %ld", (unsigned char)(-n * 9999), -n, -n * 9999999999L >> 4 & 15);
	scalars(-n, -n * 99, -n * 9999, -n * 9999999999L, -n, n > 0);
	EXPECT("stacked a g h ninth tenth", "%d, %d, %d, %d, %d", n, n + 6, n + 7, -n, -2 * n);
	stacked(n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7, -n, -2 * n);

	EXPECT("members r->id r->tiny r->port r->next->id", "%d, %d, %d, %d", r->id, r->tiny, r->port, r->next->id);
	EXPECT("members r->signed_bits r->unsigned_bits r->across r->tight.wide", "%d, %d, %lld, %lld",
	       r->signed_bits, r->unsigned_bits, (long long)r->across, (long long)r->tight.wide);
	EXPECT("members r->whole r->half r->other_half", "%ld, %d, %d", r->whole, r->half, r->other_half);
	EXPECT("members r->points[2].y r->grid[1][1] r[1].id r->points[1]", "%d, %d, %d, {\"x\": 3, \"y\": 4}", -n, -n, r[1].id);
	EXPECT("members r->colour r->ratio r->share", "\"RED\", %f, %f", r->ratio, r->share);
	EXPECT("members r->path:string r->name:string", "\"%s\", \"%.8s\"", r->path, r->name);
	members(r);

	EXPECT("by_value p.lo p.hi s.b s.c b.middle[1] b.last", "%ld, %ld, %d, %d, %ld, %ld", p.lo, p.hi, -n, n, b.middle[1], b.last);
	EXPECT("by_value p s", "{\"lo\": %ld, \"hi\": %ld}, {\"a\": %d, \"b\": %d, \"c\": %d}", p.lo, p.hi, n + 1, -n, n);
	by_value(p, (struct small){n + 1, -n, n}, b);
	EXPECT("after_floats n at.y", "%d, %d", -n, at.y);
	after_floats(n, -n, n, at);
	EXPECT("addressed n p.hi", "%d, %ld", -n, p.hi);
	addressed(-n, p);
	EXPECT("changed_at_once n", "%d", n);
	changed_at_once(n);

	global_count = -n * 7L;
	file_origin.y = n * 11;
	EXPECT("globals global_count file_origin.y calls g=@global_count", "%ld, %d, %ld, %ld", global_count, file_origin.y, n - seed, global_count);
	globals();

	EXPECT("cloned constant variable", "2, %d", n);
	cloned(2, &at, n);
	EXPECT("cloned constant variable", "2, %d", -n);
	cloned(2, &at, -n);

	EXPECT("inlined r->id delta", "%d, -5", r->id);
	EXPECT("inlined r->id delta", "%d, %d", r->next->id, n * 3 + 1);
	EXPECT("inlined r->id delta", "%d, %d", r[1].id, -n);
	three_callers(r, n);
	EXPECT("through_pointer at->x at->y", "%d, %d", n, -n);
	implicit(n);
	EXPECT("spilled n", "%d", n - 1);
	spilling(n);
	for (int i = 0; i < 3; i++)
		EXPECT("unrolled step", "%d", n + i);
	unrolling(n);

	for (int i = 0; i < 2; i++) {
		EXPECT_LINE(LOCALS_LINE, "i n table[3] doubled divided", "%d, %d, %d, %d, %d", i, 1000 + i, 3 - n, -2 * n, -n / 3 + (-n >> 1));
		EXPECT("locals:10 gone", "%d", 4242);
	}
	locals(-n, 4242);
	EXPECT("looping count", "%d", n - 4);
	looping(n - 4);
	EXPECT("split n", "%d", n);
	EXPECT("split n", "%d", -n);
	EXPECT("split n", "%d", -2 * n);
	sink(split(n));
	sink(split(-n));
	sink(split(-2 * n));

	EXPECT("returns_int%return $retval", "%d", -n);
	sink(returns_int(n));
	EXPECT("returns_pair%return $retval.hi", "%d", -n);
	sink(returns_pair(n).hi);
	EXPECT("returns_big n", "%d", n);
	sink(returns_big(n).last);
	EXPECT("returns_pointer%return $retval->id", "%d", r->next->id);
	sink(returns_pointer(r)->id);
}

int main(void)
{
	run(seed);
	run(seed + 1);
	return 0;
}
