/* For each number N on its input, or as its argument, it calls tick() N times, and says "done". */
#include <stdio.h>
#include <stdlib.h>

struct item { unsigned long big; };

static struct item item = { -3UL };
static long calls;

/* Every third call has no item. */
__attribute__((noipa)) void tick(long n, long pid, const struct item *it)
{
	asm volatile("" :: "r"(n), "r"(pid), "r"(it));
}

static void run(long count)
{
	for (; count > 0; count--, calls++)
		tick(calls, -calls, calls % 3 ? &item : NULL);
	puts("done");
	fflush(stdout);
}

int main(int argc, char **argv)
{
	long count;

	if (argc > 1)
		run(atol(argv[1]));
	else
		while (scanf("%ld", &count) == 1)
			run(count);
	return 7;
}
