// Serves requests whose values the tests know. argv[1] is their number; argv[2] makes a child too.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum method { GET, PUT = 5, BROKEN = -1 };

struct request {
	int id;
	enum method method;
	const char *path;
	unsigned long size;
	char tag[4];
	int level : 5;
	bool urgent;
	struct { short x, y; };
	double weight;
	short codes[2];
};

static const char *paths[] = {"/index.html", "/lib/libc.so", "\033[2J\xff\"", "/lib/libc.so.6"};
volatile long sink;

__attribute__((noipa)) long handle(struct request *r, long delta, const char *name)
{
	long twice = 2 * delta;
	sink = twice;
	return r ? r->id - 1000 : -1;
}

static inline __attribute__((always_inline)) void note(int amount) { sink += amount; }
__attribute__((noipa)) void step_one(int n) { note(n); }
__attribute__((noipa)) void step_two(long a, int n) { note(n); }

__attribute__((noipa)) void dispatch(struct request *r, const char *name)
{
	sink = handle(r, r ? 3 - r->id : 0, name);
}

__attribute__((noipa)) void serve(int count)
{
	char name[600] = "";
	for (int i = 0; i < count; i++) {
		struct request r = {
			i, i % 3 == 0 ? GET : i % 3 == 1 ? PUT : BROKEN, paths[i % 4], 1UL << (9 * i % 64),
			"ab", -3, i % 2, {-1, 2}, 0.5, {7, -7},
		};
		if (i % 2)
			memcpy(r.tag, "full", 4);
		memset(name, 'n', i == 7 ? 599 : i % 7);
		name[i == 7 ? 599 : i % 7] = 0;
		dispatch(&r, name);
	}
	dispatch(NULL, NULL);
}

int main(int argc, char **argv)
{
	if (argc > 2 && fork())
		wait(NULL);
	printf("pid %d\n", getpid());
	fflush(stdout);
	serve(atoi(argv[1]));
	step_one(11);
	step_two(0, -22);
	return 0;
}
