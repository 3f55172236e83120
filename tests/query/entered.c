// Functions that change their parameters, and what those point to. argv[1] picks a case.
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __clang__
#define PROBED __attribute__((noinline, weak))
#else
#define PROBED __attribute__((noipa))
#endif

struct job { int id; long size; char name[8]; char log[600]; };
struct pair { int left; long right; };
struct wide { long first; char text[16]; long last; };
int served;

PROBED void touch(void *what) { __asm__ volatile("" : : "r"(what) : "memory"); }

PROBED int serve(struct job *job, char *path, int tries)
{
	int result = tries * 100;
	while (tries--)
		job->size += 10;
	strcpy(job->name, "after");
	strcpy(job->log, "done");
	path[0] = 'X';
	served++;
	touch(&tries);
	return result;
}

// The pair comes in registers. The wide one and the last number come on the stack.
PROBED long spoil(struct pair pair, struct wide wide, long c, long d, long e, long f, long seventh)
{
	long sum = pair.right + wide.last + c + d + e + f + seventh;
	pair.left = pair.right = wide.first = wide.last = wide.text[0] = seventh = 0;
	touch(&pair), touch(&wide), touch(&seventh);
	return sum;
}

PROBED long length(const char *text) { return text ? strlen(text) + 1 : 0; }

static void values(void)
{
	static char long_text[2000];
	for (int id = 1; id <= 3; id++) {
		struct job job = {id, id, "before", "new"};
		char path[] = {'/', '0' + id, 0};
		serve(&job, path, id + 1);
	}
	served += spoil((struct pair){-1, 2}, (struct wide){3, "four", 5}, 6, 7, 8, 9, 10);
	served += length(memset(long_text, 'a', 1500)) + length(0);
}

static long now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000 + time.tv_nsec;
}

// Returns how long it took by its own clock. Its caller's readings lie outside any probe's.
PROBED long waits(long id, int micros, int depth)
{
	long start = now();
	if (depth) {
		long before = now(), inner = waits(id + 1, micros, depth - 1), outer = now() - before;
		printf("%ld %ld %ld\n", id + 1, inner, outer);
	}
	usleep(micros);
	return now() - start;
}

static void *worker(void *number)
{
	for (long id = 1000 * (long)number; id < 1000 * (long)number + 100; id += 10) {
		long before = now(), inner = waits(id, 1000 << 2 * (long)number, 1), outer = now() - before;
		printf("%ld %ld %ld\n", id, inner, outer);
	}
	return 0;
}

static void timed(void)
{
	pthread_t threads[3];
	for (long n = 0; n < 3; n++)
		pthread_create(&threads[n], 0, worker, (void *)n);
	for (int n = 0; n < 3; n++)
		pthread_join(threads[n], 0);
}

PROBED int blocks(int n)
{
	char byte;
	printf("in %d\n", n), fflush(stdout);
	return read(0, &byte, 1) + n;
}

int main(int count, char **argv)
{
	if (!strcmp(argv[1], "values"))
		values();
	if (!strcmp(argv[1], "timed"))
		timed();
	if (!strcmp(argv[1], "blocked"))
		served = blocks(10) + blocks(20);
}
