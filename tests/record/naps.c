/* Sleeps once for 600 ms and twenty times for 10 ms, through libc, which has no frame pointers. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

static volatile int sink;

static long now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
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

/*
 * A busy machine makes sleeps longer, so it prints how long they really took. With an argument it
 * adds how much of the short ones it spent on the CPU, which under emulation is not little.
 */
int main(int count, char **arguments)
{
	long start = now(CLOCK_MONOTONIC);

	long_wait();
	long middle = now(CLOCK_MONOTONIC), busy = now(CLOCK_THREAD_CPUTIME_ID);

	short_waits();
	busy = now(CLOCK_THREAD_CPUTIME_ID) - busy;
	printf("%ld %ld\n", middle - start, now(CLOCK_MONOTONIC) - middle);
	if (count > 1)
		printf("%ld\n", busy);
	return 0;
}
