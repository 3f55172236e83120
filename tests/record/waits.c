/* Waits in the way that its argument names. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))

static volatile long sink;
static int ends[2];

NOINLINE void wait_for_byte(void)
{
	char byte;

	sink += read(ends[0], &byte, 1);
}

NOINLINE void *feed(void *unused)
{
	pthread_setname_np(pthread_self(), "feeder");
	usleep(200000);
	sink += write(ends[1], "x", 1);
	return NULL;
}

NOINLINE void *burn(void *ticks)
{
	while (clock() < (long)ticks)
		for (int i = 0; i < 100000; i++)
			sink++;
	return NULL;
}

NOINLINE void write_to_disk(void)
{
	static char block[4096] __attribute__((aligned(4096)));
	int fd = open("scratch", O_WRONLY | O_CREAT | O_DIRECT | O_SYNC, 0600);

	for (int i = 0; i < 20; i++)
		sink += write(fd, block, sizeof(block));
}

NOINLINE void descend(int depth)
{
	if (depth)
		descend(depth - 1);
	else
		usleep(10000);
	sink++;
}

NOINLINE void chatter(void)
{
	for (int i = 0; i < 3000; i++)
		usleep(50);
}

int main(int argc, char **argv)
{
	pthread_t thread;
	cpu_set_t one = {0};

	sink += pipe(ends);
	if (!strcmp(argv[1], "pipe")) {
		pthread_create(&thread, NULL, feed, NULL);
		wait_for_byte();
	} else if (!strcmp(argv[1], "child")) {
		if (!fork())
			return feed(NULL) != NULL;
		wait(NULL);
	} else if (!strcmp(argv[1], "crowd")) {
		CPU_SET(sched_getcpu(), &one);
		sched_setaffinity(0, sizeof(one), &one);
		pthread_create(&thread, NULL, burn, (void *)(CLOCKS_PER_SEC / 5));
		burn((void *)(CLOCKS_PER_SEC / 5));
	} else if (!strcmp(argv[1], "disk")) {
		write_to_disk();
	} else if (!strcmp(argv[1], "stacks")) {
		for (int depth = 0; depth < 10; depth++)
			descend(depth);
	} else if (!strcmp(argv[1], "chatter")) {
		chatter();
	} else {
		/* One thread waits for ever, and with "busy" another runs. */
		if (!strcmp(argv[1], "busy"))
			pthread_create(&thread, NULL, burn, (void *)(600L * CLOCKS_PER_SEC));
		puts("ready");
		fflush(stdout);
		wait_for_byte();
	}
	return 0;
}
