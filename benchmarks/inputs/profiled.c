/* Sorts through libc as often as its argument says, and prints the CPU milliseconds that took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static volatile int sink;

__attribute__((noipa)) static int compare(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

__attribute__((noipa)) void sort(void)
{
	int numbers[1024];

	for (int i = 0; i < 1024; i++)
		numbers[i] = i * 7919 % 1024;
	qsort(numbers, 1024, sizeof(int), compare);
	sink = numbers[0];
}

int main(int argc, char **argv)
{
	for (long turns = atol(argv[1]); turns; turns--)
		sort();
	printf("%.1f\n", clock() * 1000.0 / CLOCKS_PER_SEC);
	return 0;
}
