/* Makes many threads or processes, in the way that its argument names. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_barrier_t everyone;

/* Takes exactly one page fault, at a known place. */
__attribute__((noipa)) void touch(char *page)
{
	*page = 1;
}

static void fault(void)
{
	touch(mmap(NULL, 4096, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

static void *member(void *unused)
{
	pthread_barrier_wait(&everyone);
	fault();
	return NULL;
}

/* The last thread makes the late ones at a first byte of input. At a second, each faults. */
static pthread_t threads[400];
static int early = 300, late = 20;

static void *spawn(void *unused)
{
	char byte;

	if (read(0, &byte, 1) == 1)
		for (int i = 0; i < late; i++)
			pthread_create(&threads[early + i], NULL, member, NULL);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t spawner;
	char byte;

	if (!strcmp(argv[1], "forks")) {
		for (int i = atoi(argv[2]); i; i--) {
			if (!fork()) {
				fault();
				_exit(0);
			}
			if (i % 16 == 1)
				while (wait(NULL) > 0)
					;
		}
		return 0;
	}
	pthread_barrier_init(&everyone, NULL, early + late + 1);
	for (int i = 0; i < early; i++)
		pthread_create(&threads[i], NULL, member, NULL);
	pthread_create(&spawner, NULL, spawn, NULL);
	puts("ready");
	fflush(stdout);
	pthread_join(spawner, NULL);
	puts("spawned");
	fflush(stdout);
	if (read(0, &byte, 1) == 1)
		pthread_barrier_wait(&everyone);
	for (int i = 0; i < early + late; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
