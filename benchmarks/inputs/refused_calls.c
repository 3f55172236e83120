/*
 * Prints the nanoseconds that a tracer adds to a call of faccessat. The kernel refuses the call's
 * mode at once, and faccessat2, which is not traced, runs the same code. The two take turns in short
 * batches, and the best batch of each counts.
 */
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 500 };

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void)
{
	char path[] = "/usr/share/zoneinfo/Europe/Amsterdam";
	long calls[] = {SYS_faccessat, SYS_faccessat2};
	double best[] = {1e18, 1e18};

	for (long batch = 0; batch < 2 * HITS / BATCH; batch++) {
		double start = now();
		for (long i = 0; i < BATCH; i++)
			syscall(calls[batch % 2], i % 16, path, 1000 + i * 37, 0);
		double spent = now() - start;
		best[batch % 2] = spent < best[batch % 2] ? spent : best[batch % 2];
	}
	fprintf(stderr, "ns %f\n", (best[0] - best[1]) / BATCH);
	return 0;
}
