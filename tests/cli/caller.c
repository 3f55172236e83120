/* Calls getpriority(0, MARK) N times itself, in a thread, in a child and in a grandchild. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int count;

__attribute__((noinline)) void ask(int number)
{
	syscall(SYS_getpriority, 0, 4000000 + number);
	asm volatile("");
}

__attribute__((noinline)) void *ask_all(void *unused)
{
	for (int number = 0; number < count; number++)
		ask(number);
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t thread;

	count = atoi(argv[1]);
	if (argc > 2 && argv[2][0] == 'a') {	/* alone */
		ask_all(NULL);
		return 0;
	}
	if (argc > 2 && argv[2][0] == 'f') {	/* forever */
		puts("ready");
		fflush(stdout);
		for (;; usleep(200))
			ask_all(NULL);
	}
	if (argc > 2 && argv[2][0] == 'w')	/* wait for a line */
		getchar();
	pthread_create(&thread, NULL, ask_all, NULL);
	pthread_join(thread, NULL);
	if (!fork())
		fork();
	ask_all(NULL);
	while (wait(NULL) > 0)
		;
	return 0;
}
