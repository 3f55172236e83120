/* READERS threads are all inside read() at once, and each then gets 7 bytes. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define READERS 40

static int ends[2];

static void *reader(void *tid)
{
	char bytes[7];

	*(volatile int *)tid = gettid();
	return read(ends[0], bytes, sizeof(bytes)) == sizeof(bytes) ? NULL : tid;
}

static int is_in_read(int tid)
{
	char path[64], line[256] = "", expected[32];

	sprintf(path, "/proc/self/task/%d/syscall", tid);
	int fd = open(path, O_RDONLY);

	if (fd >= 0 && read(fd, line, sizeof(line) - 1) >= 0)
		close(fd);
	sprintf(expected, " %#x ", ends[0]);
	return strchr(line, ' ') && !strncmp(strchr(line, ' '), expected, strlen(expected));
}

int main(void)
{
	static volatile int tids[READERS];
	static char all[7 * READERS];
	pthread_t threads[READERS];
	void *failed = NULL;

	if (pipe(ends))
		return 1;
	for (int i = 0; i < READERS; i++) {
		pthread_create(&threads[i], NULL, reader, (void *)&tids[i]);
		while (!is_in_read(tids[i]))
			usleep(1000);
	}
	getppid();
	if (write(ends[1], all, sizeof(all)) != sizeof(all))
		return 1;
	for (int i = 0; i < READERS && !failed; i++)
		pthread_join(threads[i], &failed);
	return failed != NULL;
}
