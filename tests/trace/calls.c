/* Makes system calls whose arguments the tests know. Each argument names a scene to play. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/filter.h>
#include <linux/openat2.h>
#include <linux/perf_event.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-result"

static void files(void)
{
	char text[64], head[2], tail[8];
	int fd = open("made", O_RDWR | O_CREAT | O_TRUNC, 0640), ends[2];
	struct open_how how = {.flags = O_RDONLY, .resolve = RESOLVE_BENEATH};
	struct flock lock = {.l_type = F_WRLCK, .l_start = 3, .l_len = 4};
	struct stat status;

	writev(fd, (struct iovec[]){{"abc", 3}, {"def", 3}}, 2);
	preadv(fd, (struct iovec[]){{head, sizeof(head)}, {tail, sizeof(tail)}}, 2, 1);
	pread(fd, text, sizeof(text), 2);
	lseek(fd, -2, SEEK_END);
	fstatat(AT_FDCWD, "made", &status, AT_SYMLINK_NOFOLLOW);
	fcntl(fd, F_SETLK, &lock);
	symlinkat("made", AT_FDCWD, "link");
	readlinkat(AT_FDCWD, "link", text, sizeof(text));
	renameat(AT_FDCWD, "link", AT_FDCWD, "moved");
	syscall(SYS_openat2, AT_FDCWD, "moved", &how, sizeof(how));
	unlinkat(AT_FDCWD, "moved", 0);
	unlinkat(AT_FDCWD, "made", 0);
	fsync(fd);
	free(getcwd(NULL, 0));
	pipe2(ends, O_CLOEXEC);
	write(ends[1], "0123456789012345678901234567890123456789", 40);
	poll(&(struct pollfd){ends[0], POLLIN | POLLOUT}, 1, 0);
	fd_set readable = {0};
	FD_SET(ends[0], &readable);
	FD_SET(ends[1], &readable);
	pselect(ends[1] + 1, &readable, NULL, NULL, NULL, NULL);
	ioctl(ends[0], FIONREAD, &(int){0});
	int waiter = epoll_create1(0);
	struct epoll_event events[4] = {{EPOLLIN, {.u64 = 0x1234}}};
	epoll_ctl(waiter, EPOLL_CTL_ADD, ends[0], events);
	epoll_pwait(waiter, events, 4, 0, NULL);
	eventfd(0, 0);
	fdatasync(syscall(SYS_openat2, -1, "/proc/self/ns/uts", &(struct open_how){0}, sizeof(how)));
	waitpid(1, &(int){0}, 0);
	memfd_create("memory", 0);
	syscall(SYS_perf_event_open,
		&(struct perf_event_attr){.type = 99, .size = 64, .exclude_hv = 1, .precise_ip = 2}, 0,
		-1, -1, 0);
}

static void sockets(void)
{
	struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}, peer;
	struct sockaddr_in6 remote = {AF_INET6, htons(443), .sin6_addr.s6_addr = {0x20, 1, [15] = 9}};
	struct sockaddr_un local = {AF_UNIX, "no-socket"}, hidden = {AF_UNIX, "\0hidden"};
	int server = socket(AF_INET, SOCK_STREAM, IPPROTO_TCP), pair[2];
	int client = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	socklen_t size = sizeof(address);
	char text[16];

	bind(server, (void *)&address, size);
	listen(server, 1);
	getsockname(server, (void *)&address, &size);
	connect(client, (void *)&address, size);
	accept4(server, (void *)&peer, &size, 0);
	memset(&peer, 0x55, sizeof(peer));
	getpeername(client, (void *)&peer, &(socklen_t){4});
	setsockopt(client, IPPROTO_TCP, 1, &(int){1}, sizeof(int));
	connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&local, sizeof(local));
	connect(-1, (void *)&hidden, 9);
	connect(-1, (void *)&remote, sizeof(remote));
	socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
	sendmsg(pair[0], &(struct msghdr){.msg_iov = &(struct iovec){"ping", 4}, .msg_iovlen = 1}, 0);
	recvmsg(pair[1], &(struct msghdr){.msg_iov = &(struct iovec){text, 16}, .msg_iovlen = 1}, 0);
}

/* `data` on a page that this process has never touched. */
static char *untouched(const char *data, size_t size)
{
	int fd = memfd_create("page", 0);

	write(fd, data, size);
	return mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0);
}

static void strings(void)
{
	static char path[5001];

	for (int at = 0; at < 5000; at++)
		path[at] = at % 100 == 99 ? '/' : 'a' + at % 26;
	faccessat(AT_FDCWD, path, F_OK, 0);
	mkdirat(-1, path, 0);
	path[4000] = 0;
	chdir(path);
	unlinkat(AT_FDCWD, "caf\xc3\xa9-\xff\xfe-\x1b[2J\xc2\x9b\xe2\x80\xae\"\\\n", 0);
	truncate(untouched("never-touched", 14), 0);
	chroot((char *)8);
	fchownat(-1, "", 0, 0, 0);
	syscall(1000, 1, 2, 3, 4, 5, 6);
	prctl(PR_SET_NAME, "\x1b]0;owned\a");
}

static void untouched_exec(void)
{
	char *page = untouched("/bin/true\0second", 17);

	execve(page, (char *[]){page, page + 10, NULL}, NULL);
}

static void handle(int number)
{
}

static void signals(void)
{
	sigset_t set;
	int status;

	sigemptyset(&set);
	sigaddset(&set, SIGUSR2);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_mask = set}, NULL);
	kill(getpid(), SIGUSR1);
	if (!fork())
		_exit(7);
	wait(&status);
	if (!fork())
		*(volatile int *)16 = prctl(PR_SET_DUMPABLE, 0);
	wait(&status);
}

static void *count(void *times)
{
	for (long left = (long)times; left; left--)
		syscall(SYS_getpgid, left);
	return NULL;
}

static void threads(void)
{
	pthread_t made[3];

	for (int index = 0; index < 3; index++)
		pthread_create(&made[index], NULL, count, (void *)100);
	for (int index = 0; index < 3; index++)
		pthread_join(made[index], NULL);
}

static void flood(void)
{
	count((void *)200000);
}

static void *replace(void *unused)
{
	return (void *)(long)execl("/bin/true", "true", "from-thread", NULL);
}

static void thread_exec(void)
{
	pthread_create(&(pthread_t){0}, NULL, replace, NULL);
	pause();
}

static void refused(void)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_chdir, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 13),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code});
	chdir((char[]){"forbidden"});
}

static __attribute__((noinline)) void nap(void)
{
	usleep(60000);
	asm volatile("");
}

static void aio(void)
{
	char data[] = "written later";
	struct iocb request = {.aio_lio_opcode = IOCB_CMD_PWRITE, .aio_buf = (long)data,
			       .aio_nbytes = strlen(data), .aio_fildes = memfd_create("aio", 0)};
	aio_context_t context = 0;

	syscall(SYS_io_setup, 1, &context);
	syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request});
}

/* Answer each byte of input with a getsid of it, in whichever thread is free. */
static void *echo(void *unused)
{
	printf("%d\n", gettid());
	fflush(stdout);
	for (char byte; read(0, &byte, 1) == 1;)
		getsid(byte);
	syscall(SYS_getpgid, 0);
	return NULL;
}

static void serve(void)
{
	pthread_t other;

	pthread_create(&other, NULL, echo, NULL);
	echo(NULL);
	pthread_join(other, NULL);
}

/* Buffers of every length around the one up to which the tracer takes a shortcut. */
static void buffers(void)
{
	char text[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN", copy[64];
	int ends[2];

	pipe2(ends, O_NONBLOCK);
	for (size_t size = 0; size < sizeof(text); size++) {
		write(ends[1], text, size);
		read(ends[0], copy, size ? sizeof(copy) : 0);
	}
	write(ends[1], untouched("untouched", 9), 9);
	syscall(SYS_write, ends[1], 8, 3);
}

static void *chatter(void *unused)
{
	for (;;)
		syscall(SYS_getpgid, 0);
	return NULL;
}

/* Make no pause between calls, beside whatever scene comes next. */
static void busy(void)
{
	pthread_create(&(pthread_t){0}, NULL, chatter, NULL);
}

static void wait_for_input(void)
{
	getsid(0);
	read(0, (char[1]){0}, 1);
}

static void int80(void)
{
#ifdef __x86_64__
	char *low = mmap(NULL, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
	int ends[2];
	long result;

	pipe(ends);
	write(ends[1], "thirty-two", 10);
	/* 3 is read here, and close in the 64-bit table. The kernel ignores the upper halves. */
	asm volatile("int $0x80"
		     : "=a"(result)
		     : "a"(3), "b"(ends[0] | 1l << 40), "c"(low), "d"(64)
		     : "memory", "r8", "r9", "r10", "r11");
#endif
}

#define SCENE(name) {#name, name}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*play)(void);
	} scenes[] = {
		SCENE(files),	SCENE(sockets),	    SCENE(strings), SCENE(untouched_exec),
		SCENE(signals), SCENE(threads),	    SCENE(flood),   SCENE(thread_exec),
		SCENE(refused), SCENE(nap),	    SCENE(aio),	    SCENE(serve),
		SCENE(int80),	SCENE(buffers),	    SCENE(busy),    SCENE(wait_for_input),
	};

	for (int word = 1; word < argc; word++)
		for (size_t index = 0; index < sizeof(scenes) / sizeof(*scenes); index++)
			if (!strcmp(argv[word], scenes[index].name)) {
				/* This marks where the scene starts. */
				syscall(SYS_getpriority, 99, word);
				scenes[index].play();
			}
	return 0;
}
