/* Code whose debug info misleads a plain reading. It prints what each probe must see. */
#include <stdio.h>

#define KEPT __attribute__((noinline, used))
#define INLINE static inline __attribute__((always_inline))
#ifdef ORACLE
#define EXPECT(definition, format, ...) printf("[\"" definition "\", " format "]\n", __VA_ARGS__);
#define EXPECT_HERE(names, format, ...) \
	printf("[\"optimised.c:%d " names "\", " format "]\n", __LINE__, __VA_ARGS__);
#else
#define EXPECT(...)
#define EXPECT_HERE(...)
#endif

volatile long total;
volatile int input[] = {3, -5, 0, 100000, -77, 0x1234, -40000};

KEPT void sink(long value) { total += value; __asm__ volatile("" ::: "memory"); }

/* What a statement assigns has a location from the very address at which it starts. */
INLINE void overwrites(long kept, long lost)
{
	EXPECT("overwrites lost", "%ld", lost)
	EXPECT_HERE("lost", "%ld", lost) lost = 0;
	total = kept + lost;
}

/* The parameter has no location on entry, and soon has one for another value. */
static __attribute__((noinline)) void reuses(int first, int second)
{
	EXPECT("reuses second", "%d", second)
	second = first;
	total = second >> 1;
	total = first % 7;
}

KEPT void copies(long from, long to)
{
	EXPECT("copies to", "%ld", to)
	to = from;
	total = to;
}

/* Its slot in the frame is filled, and then changed. */
INLINE void escapes(long n)
{
	EXPECT("escapes n", "%ld", n)
	__asm__ volatile("" : : "r"(&n) : "memory");
	n += 5;
	__asm__ volatile("" : : "r"(&n) : "memory");
	sink(n);
}

KEPT void escaping(long n) { sink(0); escapes(n); }

/* Narrow arithmetic, on registers that hold more. */
INLINE void narrow(signed char c) { EXPECT("narrow c", "%d", c) sink(0); }
INLINE void wide(int n) { EXPECT("wide n", "%d", n) sink(0); }
KEPT void halves(short s) { narrow(s / 2); sink(s); }
KEPT void shifts(int n) { wide((unsigned char)n >> 3); sink(n); }
KEPT void divides(unsigned u) { narrow(u / 3); sink(u); }
KEPT void signs(int n) { wide(n / 3); wide(n % 7); wide(n >> 2); wide(n > -9); sink(n); }

/* The branch is aligned, and its first statement needs no code. */
KEPT void aligned(int n, int choice)
{
	if (__builtin_expect(choice > 4, 0)) {
		EXPECT_HERE("n", "%d", n) n = 9;
		total = n;
	} else {
		sink(n);
	}
}

/* gcc drops the mark of these calls, whose lowest address is within the loop. */
struct node { struct node *next; };
INLINE void clear(struct node *at)
{
	struct node *next;

	EXPECT("clear at", "%d", !!at)
	while (at) {
		next = at->next;
		sink((long)at);
		at = next;
	}
}

KEPT void clear_both(struct node *volatile *lists, int is_locked)
{
	struct node *first = lists[0], *second = lists[1];

	if (is_locked)
		sink(0);
	clear(first);
	clear(second);
}

int main(void)
{
	struct node last = {0}, head = {&last}, *volatile lists[][2] = {{0, &head}, {&last, 0}};

	for (int i = 0; i < 7; i++) {
		overwrites(input[i], input[6 - i] * 3L);
		reuses(input[i], input[6 - i]);
		copies(input[i], input[6 - i]);
		escaping(input[i]);
		halves(input[i]), shifts(input[i]), divides(input[i]), signs(input[i]);
		aligned(input[6 - i], input[i]);
		clear_both(lists[i & 1], i & 2);
	}
	return 0;
}
