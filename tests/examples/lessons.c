/* Known work for bpftrace and bpfload to count. It stops itself before and after.
 * usage: lessons [spin | DISK]
 */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

static char buffer[65536] __attribute__((aligned(4096)));

static void reads(int fd, int times, int size)
{
	while (times--)
		assert(read(fd, buffer, size) == size);
}

static void writes(int fd, int times, int size)
{
	while (times--)
		assert(write(fd, buffer, size) == size);
}

/* 3 opens, 11 reads, 2 calls for the timer and 10 naps. */
static void mixed(void)
{
	struct itimerspec later = { .it_value.tv_nsec = 300000000 };
	int zero = open("/dev/zero", O_RDONLY), timer = timerfd_create(CLOCK_MONOTONIC, 0);

	assert(open("/no/such/file", O_RDONLY) < 0 && open("/dev/null", O_WRONLY) >= 0);
	reads(zero, 5, 100);
	reads(zero, 3, 700);
	reads(zero, 2, 1500);
	timerfd_settime(timer, 0, &later, NULL);
	reads(timer, 1, 8);
	for (int i = 0; i < 10; i++)
		usleep(5000);
}

static void spin(void)
{
	int random = open("/dev/urandom", O_RDONLY);

	for (clock_t start = clock(); clock() - start < 3 * CLOCKS_PER_SEC;)
		reads(random, 1, sizeof(buffer));
}

static void write_to(const char *path)
{
	int disk = open(path, O_WRONLY | O_DIRECT);

	writes(disk, 5, 4096);
	writes(disk, 3, 65536);
}

int main(int argc, char **argv)
{
	pid_t self = getpid();

	/* On Linux 6.12 no tracepoint can read a path from a page that was never touched. */
	assert(access("/dev/zero", R_OK) == 0);
	kill(self, SIGSTOP);
	if (argc == 1)
		mixed();
	else if (!strcmp(argv[1], "spin"))
		spin();
	else
		write_to(argv[1]);
	kill(self, SIGSTOP);
}
