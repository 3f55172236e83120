/* One function inlined at three sites, and then called with NULL. */
#include <stddef.h>

struct request { long padding; int id; const char *path; struct { short a, b; } range; };

volatile long total;
volatile int seed = 1;

__attribute__((noipa)) void sink(const void *pointer, int value) { total += value + !pointer; }

static inline __attribute__((always_inline)) void handle(struct request *r, int delta)
{
	sink(r, delta);
	sink(r, delta);
}

__attribute__((noipa)) void first(struct request *r, int n) { handle(r, n); total++; }
__attribute__((noipa)) void second(int n, struct request *all) { handle(all + 1, 2 * n); total++; }
__attribute__((noipa)) void third(long unused, long also, struct request **r) { handle(*r, -30); total++; }

int main(void)
{
	struct request all[] = {
		{0, 101, "/first", {1, -1}}, {0, 102, "/the second is too long", {2, -2}}, {0, -103, NULL, {3, -3}},
	};
	struct request *last = &all[2];

	first(all, -10 * seed);
	second(-10 * seed, all);
	third(0, 0, &last);
	first(NULL, -40 * seed);
	return 0;
}
