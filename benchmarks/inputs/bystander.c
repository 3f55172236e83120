/*
 * bystander                  is the traced copy: it says that it runs, and waits for its input to end
 * bystander calls COUNT      makes system calls, and prints the nanoseconds that one took
 * bystander function COUNT   likewise calls the function that is probed in the traced copy
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 500 };

volatile long sink;

__attribute__((noipa)) void handle(long n)
{
	sink = n;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

static int by_value(const void *one, const void *other)
{
	return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

int main(int argc, char **argv)
{
	char byte = 0;

	if (argc < 3) {
		if (write(1, "running\n", 8) != 8 || read(0, &byte, 1))
			return 1;
		handle(4242);
		return open("/the/traced/copy", O_RDONLY) >= 0;
	}
	long batches = atol(argv[2]) / BATCH, makes_calls = !strcmp(argv[1], "calls");
	double *spent = calloc(batches, sizeof(double));
	int null = open("/dev/null", O_WRONLY);

	for (long batch = 0; batch < batches; batch++) {
		double start = now();

		for (int i = 0; i < BATCH; i++)
			if (makes_calls)
				sink = write(null, &byte, 1);
			else
				handle(1);
		spent[batch] = (now() - start) / BATCH;
	}
	/* The first decile leaves out whatever else the machine did. */
	qsort(spent, batches, sizeof(double), by_value);
	printf("%f\n", spent[batches / 10]);
	return 0;
}
