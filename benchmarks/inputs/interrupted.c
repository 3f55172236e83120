/*
 * interrupted SLICES [FROM TO]
 *
 * Reads the clock in a loop, for slices of 2 ms. A long gap between two readings is time that was
 * taken from it, however fast the CPU happens to run. It prints the nanoseconds taken from each.
 *
 * With two FIFOs it stays on one CPU, and passes a byte on from one to the other around each slice.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define SLICE 2000000
#define SHORTEST_GAP 400

static long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

__attribute__((noipa)) static long watch_slice(void)
{
	long start = now(), last = start, taken = 0;

	while (last - start < SLICE) {
		long gap = now() - last;

		taken += gap >= SHORTEST_GAP ? gap : 0;
		last += gap;
	}
	return taken;
}

/* Gives the stack a usual depth, and enough bytes to fill a copy of it. */
__attribute__((noipa)) static long descend(int depth)
{
	volatile char room[512] = { 0 };

	return (depth ? descend(depth - 1) : watch_slice()) + room[0];
}

static void keep_to_last_cpu(void)
{
	cpu_set_t allowed;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (int cpu = 0; CPU_COUNT(&allowed) > 1; cpu++)
		CPU_CLR(cpu, &allowed);
	sched_setaffinity(0, sizeof(allowed), &allowed);
}

int main(int argc, char **argv)
{
	int in_turns = argc > 3, from = -1, to = -1;
	char byte;

	if (in_turns) {
		keep_to_last_cpu();
		from = open(argv[2], O_RDWR);
		to = open(argv[3], O_RDWR);
	}
	for (long slices = atol(argv[1]); slices; slices--) {
		if (in_turns && read(from, &byte, 1) != 1)
			return 1;
		printf("%ld\n", descend(10));
		if (in_turns && write(to, &byte, 1) != 1)
			return 1;
	}
	return 0;
}
