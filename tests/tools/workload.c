/* Does the jobs that its arguments name, and prints what only it knows, as JSON. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/openat2.h>
#include <malloc.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))
#define FACT(name, ...) dprintf(1, "{\"kind\": \"fact\", \"" name "}\n", __VA_ARGS__)
#define APART __attribute__((noipa))

static char data[100000];

static void opens(void)
{
	struct open_how how = { .flags = O_RDWR };
	int file = memfd_create("path", 0), fd;

	close(fd = openat(AT_FDCWD, "/dev/null", O_WRONLY | O_CLOEXEC));
	openat(AT_FDCWD, "/no/such/file", O_RDONLY);
	close(syscall(SYS_openat2, AT_FDCWD, "/dev/zero", &how, sizeof(how)));
	close(creat("/dev/null", 0));
	MUST(write(file, "/no/page", 9) == 9); /* the program itself never touches this path */
	openat(AT_FDCWD, mmap(0, 9, PROT_READ, MAP_SHARED, file, 0), O_RDONLY);
	syscall(SYS_openat, AT_FDCWD, 8, O_RDONLY);
	close(file);
	FACT("fd\": %d", fd);
}

static void execs(void)
{
	int child = fork();

	if (!child) {
		execl("/no/such/program", "none", NULL);
		execl("/bin/true", "true", "one", "two words", NULL);
	}
	waitpid(child, 0, 0);
	FACT("started\": %d", child);
}

static void calls(void)
{
	for (int i = 0; i < 700; i++)
		syscall(SYS_getppid);
	for (int i = 0; i < 30; i++)
		syscall(SYS_fchdir, -1);
}

static void old_calls(void)
{
#ifdef __x86_64__
	int call = 20; /* getpid, and writev among the 64-bit calls */

	asm volatile("int $0x80" : "+a"(call));
#endif
}

static void signals(void)
{
	int child = fork(), pidfd;

	while (!child)
		pause();
	kill(child, SIGURG);
	kill(0x7ffffff0, SIGTERM);
	syscall(SYS_tgkill, child, child, SIGWINCH);
	sigqueue(child, SIGURG, (union sigval){ 0 });
	MUST((pidfd = syscall(SYS_pidfd_open, child, 0)) >= 0);
	syscall(SYS_pidfd_send_signal, pidfd, SIGKILL, 0, 0);
	waitpid(child, 0, 0);
	FACT("signalled\": %d", child);
}

APART void nap(long milliseconds)
{
	nanosleep(&(struct timespec){ 0, milliseconds * 1000000 }, 0);
	asm volatile("");
}

static void naps(void)
{
	for (int i = 0; i < 6; i++)
		nap(i < 5 ? 5 : 70);
}

static void *volatile kept;
static volatile size_t too_much = -4096;
APART void leak_thrice(void) { for (volatile int i = 0; i < 3; i++) kept = malloc(1000); }
APART void leak_zeros(void) { kept = calloc(7, 100); }
APART void leak_grown(void) { kept = malloc(10); kept = realloc(kept, 200000); }
APART void leak_new(void) { kept = 0; kept = realloc(kept, 33); }
APART void leak_unmoved(void) { kept = malloc(55); kept = realloc(kept, too_much); }
APART void leak_aligned(void) { void *block; MUST(!posix_memalign(&block, 64, 640)); }
APART void leak_page(void) { kept = aligned_alloc(4096, 4096); }
APART void *leak_nothing(void *block)
{
	free(block);
	kept = malloc(20);
	kept = realloc(kept, 0);
	return kept = malloc(too_much);
}

APART void leaks(void)
{
	pthread_t thread;

	leak_thrice(), leak_zeros(), leak_grown(), leak_new(), leak_unmoved(), leak_aligned();
	leak_page();
	pthread_create(&thread, 0, leak_nothing, malloc(12345));
	pthread_join(thread, 0);
}

static int port_of(int fd)
{
	struct sockaddr_in6 own;

	getsockname(fd, (void *)&own, &(socklen_t){ sizeof(own) });
	return ntohs(own.sin6_port);
}

static int call(int family, int port, int flags, struct sock_fprog *filter)
{
	struct sockaddr_in v4 = { AF_INET, htons(port), { inet_addr("127.0.0.2") } };
	struct sockaddr_in6 v6 = { AF_INET6, htons(port), .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	int fd = socket(family, SOCK_STREAM | flags, 0);

	if (filter)
		MUST(!setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, filter, sizeof(*filter)));
	connect(fd, family == AF_INET ? (void *)&v4 : (void *)&v6, sizeof(v6));
	return fd;
}

static int listener(int family)
{
	struct sockaddr_in v4 = { AF_INET, 0, { inet_addr("127.0.0.2") } };
	struct sockaddr_in6 v6 = { AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	int fd = socket(family, SOCK_STREAM, 0);

	MUST(!bind(fd, family == AF_INET ? (void *)&v4 : (void *)&v6, sizeof(v6)) && !listen(fd, 5));
	return fd;
}

static void pass(int from, int to, int size)
{
	for (int part; size; size -= part) {
		part = size < 10000 ? size : 10000;
		MUST(write(from, data, part) == part && recv(to, data, part, MSG_WAITALL) == part);
	}
}

static void tcp(void)
{
	int v4 = listener(AF_INET), v6 = listener(AF_INET6), port = port_of(v4);
	int client = call(AF_INET, port, 0, 0), server = accept(v4, 0, 0);

	FACT("v4\": [%d, %d]", port_of(client), port);
	pass(client, server, 100000), pass(server, client, 3000);
	usleep(50000);
	close(client);
	MUST(read(server, data, 1) == 0);
	close(server);

	client = call(AF_INET6, port_of(v6), 0, 0), server = accept(v6, 0, 0);
	FACT("v6\": [%d, %d]", port_of(client), port_of(v6));
	pass(client, server, 5), pass(server, client, 7);
	usleep(300000); /* for the delayed acknowledgement */
	setsockopt(client, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 }, sizeof(struct linger));
	close(client);
	MUST(read(server, data, 1) < 0 && errno == ECONNRESET);
	close(server), close(v4), close(v6);
	close(call(AF_INET, port, 0, 0)); /* it is refused */
}

static int resent(int fd)
{
	struct tcp_info info;

	getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
	return info.tcpi_total_retrans;
}

/* One socket is deaf until data has been sent to it again, and another until its SYN has. */
static void losses(void)
{
	struct sock_fprog deaf = { 1, &(struct sock_filter)BPF_STMT(BPF_RET, 0) };
	int v4 = listener(AF_INET), client = call(AF_INET, port_of(v4), 0, 0);
	int server = accept(v4, 0, 0), caller;

	MUST(!setsockopt(server, SOL_SOCKET, SO_ATTACH_FILTER, &deaf, sizeof(deaf)));
	MUST(write(client, data, 123) == 123);
	while (!resent(client))
		usleep(50000);
	MUST(!setsockopt(server, SOL_SOCKET, SO_DETACH_FILTER, &deaf, sizeof(int)));
	MUST(read(server, data, 123) == 123);
	for (caller = call(AF_INET, port_of(v4), SOCK_NONBLOCK, &deaf); !resent(caller);)
		usleep(50000);
	FACT("lossy\": [%d, %d, %d], \"segments\": %d", port_of(client), port_of(caller), port_of(v4),
	     resent(client));
	close(caller), close(client), close(server), close(v4);
}

static void disk(void)
{
	static char block[4096] __attribute__((aligned(4096)));
	int fd = open("/dev/nullb0", O_RDWR | O_DIRECT);

	for (int i = 0; i < 30; i++)
		MUST((i < 20 ? pread(fd, block, 4096, 0) : pwrite(fd, block, 4096, 0)) == 4096);
	close(fd);
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* A real-time child wakes us, and then keeps our only CPU for 300 ms. */
static void starves(void)
{
	cpu_set_t first = { { 1 } };
	int ends[2];

	MUST(!sched_setaffinity(0, sizeof(first), &first) && !pipe(ends));
	if (!fork()) {
		MUST(!sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }));
		usleep(50000);
		MUST(write(ends[1], "", 1) == 1);
		for (double end = seconds() + 0.3; seconds() < end;)
			;
		_exit(0);
	}
	MUST(read(ends[0], data, 1) == 1);
	wait(0);
}

static void hogs(void)
{
	int child = fork(), status;

	if (!child) {
		MUST(write(open("/sys/fs/cgroup/small/cgroup.procs", O_WRONLY), "0", 1) == 1);
		for (;;)
			memset(mmap(0, 1 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 1 << 20);
	}
	MUST(waitpid(child, &status, 0) == child && WTERMSIG(status) == SIGKILL);
	FACT("hog\": %d", child);
}

static void waits(void)
{
	FACT("waiting\": %d", 1);
	MUST(read(0, data, 1) >= 0);
}

#define JOB(name) if (!strcmp(*argv, #name)) name()

int main(int argc, char **argv)
{
	FACT("pid\": %d", getpid());
	while (*++argv) {
		JOB(opens); JOB(execs); JOB(calls); JOB(old_calls); JOB(signals); JOB(naps); JOB(leaks);
		JOB(tcp); JOB(losses); JOB(disk); JOB(starves); JOB(hogs); JOB(waits);
	}
}
