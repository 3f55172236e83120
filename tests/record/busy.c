/* Spends its time in known places: main -> outer -> spin, and through libc's qsort. */
#include <stdlib.h>
#include <time.h>

#define NOINLINE __attribute__((noipa))

static volatile unsigned long sink;

static inline __attribute__((always_inline)) void mix(unsigned long turns)
{
	for (unsigned long i = 0; i < turns; i++)
		sink += i * i;
}

NOINLINE void spin(void)
{
	mix(200000);
}

NOINLINE void outer(void)
{
	spin();
	sink++;
}

NOINLINE static int compare(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

NOINLINE void sort(void)
{
	int numbers[512];

	for (int i = 0; i < 512; i++)
		numbers[i] = i * 7919 % 512;
	qsort(numbers, 512, sizeof(int), compare);
	sink += numbers[0];
}

int main(int argc, char **argv)
{
	long milliseconds = argc > 1 ? atol(argv[1]) : 200;

	while (clock() < milliseconds * (CLOCKS_PER_SEC / 1000)) {
		outer();
		for (int i = 0; i < 10; i++)
			sort();
	}
	return 0;
}
