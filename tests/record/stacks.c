/* Spins at the end of a call chain that is hard to unwind or to name; its argument says which. */
#include <alloca.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

static volatile long sink;

NOINLINE void spin(void)
{
	for (long end = clock() + CLOCKS_PER_SEC / 10; clock() < end;)
		for (int i = 0; i < 100000; i++)
			sink++;
}

NOINLINE void handler(int number)
{
	spin();
	sink++;
}

NOINLINE void interrupted(void)
{
	signal(SIGUSR1, handler);
	raise(SIGUSR1);
	sink++;
}

/* With both, the CFA is given by an expression. */
NOINLINE void realigned(int size)
{
	volatile char aligned[64] __attribute__((aligned(64)));
	volatile char *more = alloca(size);

	aligned[0] = more[0] = 1;
	spin();
	sink += aligned[0];
}

NOINLINE __attribute__((noreturn)) void last_words(void)
{
	spin();
	_exit(0);
}

/* Its return address lies beyond its last byte. */
NOINLINE void never_returns(void)
{
	last_words();
}

NOINLINE void deep(int depth)
{
	volatile char room[1000];

	room[0] = depth;
	if (depth)
		deep(depth - 1);
	else
		spin();
	sink += room[0];
}

/* Counts its argument down to zero. */
#ifdef __x86_64__
static const unsigned char loop[] = {0x48, 0xff, 0xcf, 0x75, 0xfb, 0xc3};
#else
static const unsigned loop[] = {0xf1000400, 0x54ffffe1, 0xd65f03c0};
#endif

NOINLINE void run_generated(void)
{
	char *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), path[64];
	FILE *map;

	memcpy(code, loop, sizeof(loop));
	__builtin___clear_cache(code, code + sizeof(loop));
	sprintf(path, "/tmp/perf-%d.map", getpid());
	map = fopen(path, "w");
	fprintf(map, "%lx 40 replaced\n%lx %zx JS:*hot loop.js:1\n", (long)code, (long)code, sizeof(loop));
	fclose(map);
	puts(path);
	((void (*)(long))code)(200000000);
}

int main(int argc, char **argv)
{
	if (!strcmp(argv[1], "signal"))
		interrupted();
	else if (!strcmp(argv[1], "realigned"))
		realigned(100 * argc);
	else if (!strcmp(argv[1], "noreturn"))
		never_returns();
	else if (!strcmp(argv[1], "deep"))
		deep(30);
	else
		run_generated();
	return 0;
}
