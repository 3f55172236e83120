// A program whose first argument chooses what it does.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#define CALLED __attribute__((noipa))
#define INLINED static inline __attribute__((always_inline))

static volatile long sink;

CALLED int step(int n) { return sink = n; }
CALLED int other(int n) { return sink = -n - 5000; }
CALLED int by_pointer(int n) { return step(n) + 1; }
int (*volatile hook)(int) = by_pointer;

INLINED int inner(int n) { return step(n + 1) + 1; }
INLINED int outer(int n) { return inner(2 * n) + other(n); }
CALLED int mixed(int n)
{
	int sum = outer(n);
	sum += step(0);
	return sum + hook(9);
}

CALLED int nap(int ms) { return usleep(1000 * ms) + ms; }
CALLED int request(const char *path, int ms) { return nap(ms) + 1; }

CALLED int optional(void) { return sink ? -ENOENT : -EACCES; }
CALLED int validate(int size)
{
	if (size > 100) {
		step(size);
		return -EINVAL; // the planted failure
	}
	sink = size;
	return 0;
}
CALLED int store(int size)
{
	int error = validate(size);
	step(error);
	return error;
}
CALLED int submit(int size)
{
	sink = 1;
	optional();
	int error = store(size);
	step(0);
	return error;
}

CALLED int fetch_file(const char *path) { return sink = open(path, O_RDONLY); }

CALLED long rounds(long times)
{
	long sum = nap(0);
	for (long n = 0; n < times; n++)
		sum += step(n);
	for (int n = 0; n < 4; n++)
		sum += other(7), sum += by_pointer(n);
	return sum;
}

CALLED int forwards(int n) { return other(n); } // a tail call
CALLED int early(void) { return forwards(1) + step(2); }

CALLED int waits(int times)
{
	for (int n = 0; n < times; n++)
		step(n);
	puts("full"), fflush(stdout), getchar();
	return other(1) + 1;
}

// Its first instruction is the head of a loop, and the start of an inlined call.
INLINED void mark(volatile int *left) { *left -= 1; }
CALLED void countdown(volatile int *left)
{
	do
		mark(left);
	while (*left);
}

CALLED int quits(int status) { step(status), exit(status); }

int main(int count, char **words)
{
	const char *mode = words[1];
	long number = count > 2 ? atol(words[2]) : 0;

	if (!strcmp(mode, "mixed"))
		mixed(3);
	if (!strcmp(mode, "requests"))
		request("/quick", 0), request("/slow", 1000), request("/quick", 1);
	if (!strcmp(mode, "submit"))
		submit(1), submit(500), submit(2);
	if (!strcmp(mode, "load"))
		fetch_file("/no/such/file");
	if (!strcmp(mode, "rounds"))
		printf("%ld\n", rounds(number));
	if (!strcmp(mode, "outside")) {
		for (long n = 0; n < number; n++)
			step(n);
		mixed(3);
	}
	if (!strcmp(mode, "forwards")) {
		for (long n = 0; n < number; n++)
			other(n);
		early();
	}
	if (!strcmp(mode, "waits"))
		waits(number);
	if (!strcmp(mode, "countdown"))
		countdown(&(int){3});
	if (!strcmp(mode, "quits"))
		quits(0);
}
