/* Sleeps once for 600 ms and twenty times for 10 ms, through libc, which has no frame pointers. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

static volatile int sink;

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

NOINLINE void nap(int milliseconds)
{
	usleep(1000 * milliseconds);
	sink++;
}

NOINLINE void long_wait(void)
{
	nap(600);
	sink++;
}

NOINLINE void short_waits(void)
{
	for (int i = 0; i < 20; i++)
		nap(10);
}

/* A busy machine makes sleeps longer, so it prints how long they really took. */
int main(void)
{
	long start = now(), middle;

	long_wait();
	middle = now();
	short_waits();
	printf("%ld %ld\n", middle - start, now() - middle);
	return 0;
}
