/* Calls hot() of hot.c in the way that argv[1] names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

long hot(long);
int hot_semaphore(void);

/* Says that it is ready, and waits for a byte or the end of its input. */
static int turn(void)
{
	char byte;

	return write(1, ".", 1) == 1 && read(0, &byte, 1) == 1;
}

static void *calls(void *count)
{
	for (long i = 0; i < (long)count; i++)
		hot(i);
	return NULL;
}

static void *after_leader(void *leader)
{
	pthread_join((pthread_t)leader, NULL);
	turn();
	return calls((void *)5);
}

static void *run_again(void *unused)
{
	execl("/proc/self/exe", "family", "wait", NULL);
	return unused;
}

/* Each generation calls before and after each of its children. Returns after 2^(depth+1)-1 tasks. */
static void tree(int depth)
{
	hot(0);
	for (int i = 0; i < 2 && depth; i++) {
		if (!fork()) {
			tree(depth - 1);
			_exit(0);
		}
		wait(NULL);
		hot(0);
	}
}

static void *call_at_the_end(void *unused)
{
	char byte;

	while (read(0, &byte, 1) > 0)
		;
	hot(0);
	return unused;
}

/* Starts 20 threads and 20 children, in a little longer than attaching takes. */
static void breed(void)
{
	pthread_t threads[20];

	for (int i = 0; i < 20; i++) {
		pthread_create(&threads[i], NULL, call_at_the_end, NULL);
		if (!fork())
			_exit(!!call_at_the_end(NULL));
		usleep(1000 * i);
	}
	for (int i = 0; i < 20; i++)
		pthread_join(threads[i], NULL), wait(NULL);
}

int main(int argc, char **argv)
{
	const char *how = argv[1];
	pthread_t thread;
	cpu_set_t one;

	if (!strcmp(how, "look")) {
		do {
			const unsigned long *code = dlsym(RTLD_DEFAULT, "hot");

			hot(0);
			dprintf(1, "%lx %lx %d\n", code[0], code[1], hot_semaphore());
		} while (getchar() == '\n');
	} else if (!strcmp(how, "call")) {
		calls((void *)3);
	} else if (!strcmp(how, "wait")) {
		turn();
		calls((void *)5);
	} else if (!strcmp(how, "jail")) {
		if (chroot(argv[2]) || chdir("/"))
			return 1;
		turn();
		calls((void *)5);
	} else if (!strcmp(how, "leave") || !strcmp(how, "leave-later")) {
		if (how[5])
			turn();
		pthread_create(&thread, NULL, after_leader, (void *)pthread_self());
		pthread_exit(NULL);
	} else if (!strcmp(how, "thread-exec")) {
		turn();
		pthread_create(&thread, NULL, run_again, NULL);
		pause();
	} else if (!strcmp(how, "tree")) {
		CPU_ZERO(&one);
		CPU_SET(sched_getcpu(), &one);
		sched_setaffinity(0, sizeof(one), &one);
		tree(4);
	} else if (!strcmp(how, "breed")) {
		turn();
		breed();
	}
	return 0;
}
