/*
 * Runs its arguments as steps, in order. A "call" is one of work(), which calls getppid().
 *   call N    N calls, numbered from 0      fork N   N children, each making one call
 *   thread    the rest runs in a thread     child    the rest runs in a child too
 *   wait      say so, and read one byte     hop N    N calls, each on the next CPU
 *   spin N    burn N ms of CPU              exit N
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

__attribute__((noipa)) long work(long number)
{
	syscall(SYS_getppid, number);
	return number + 1;
}

static void hop(long count)
{
	cpu_set_t allowed, one;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (long i = 0, cpu = 0; i < count; i++) {
		do
			cpu = (cpu + 1) % CPU_SETSIZE;
		while (!CPU_ISSET(cpu, &allowed));
		CPU_ZERO(&one);
		CPU_SET(cpu, &one);
		sched_setaffinity(0, sizeof(one), &one);
		work(i);
	}
}

static void *run(void *steps)
{
	for (char **step = steps; *step; step++) {
		long count = step[1] ? atol(step[1]) : 0;
		pthread_t thread;
		char byte;

		if (!strcmp(*step, "call")) {
			for (long i = 0; i < count; i++)
				work(i);
		} else if (!strcmp(*step, "fork")) {
			for (long i = 0; i < count; i++)
				if (!fork())
					_exit(!work(i));
		} else if (!strcmp(*step, "thread")) {
			pthread_create(&thread, NULL, run, step + 1);
			pthread_join(thread, NULL);
			break;
		} else if (!strcmp(*step, "child")) {
			fork();
		} else if (!strcmp(*step, "wait")) {
			if (write(1, ".", 1) != 1 || read(0, &byte, 1) < 0)
				exit(99);
		} else if (!strcmp(*step, "hop")) {
			hop(count);
		} else if (!strcmp(*step, "spin")) {
			while (clock() < count * (CLOCKS_PER_SEC / 1000))
				;
		} else if (!strcmp(*step, "exit")) {
			exit(count);
		}
	}
	while (wait(NULL) > 0)
		;
	return NULL;
}

int main(int argc, char **argv)
{
	run(argv + 1);
	return 0;
}
