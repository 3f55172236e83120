/* The ./app of the manual's examples:   gcc -O2 -g examples/demo/server.c -o app
 *
 * It handles three requests. Each computes a little, and then waits as if for a backend.
 * At the end it logs a line through asynchronous I/O.
 */
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum method { GET, PUT };

struct request {
	long id;
	enum method method;
	const char *path;
	long size;
};

volatile unsigned long checksum;

__attribute__((noinline)) void ask_backend(long milliseconds)
{
	if (usleep(1000 * milliseconds))
		abort();
}

__attribute__((noinline)) int handle(struct request *r)
{
	long blocks = (r->size + 511) / 512;

	for (long i = 0; i < 500000 * blocks; i++)
		checksum += i;
	ask_backend(r->method == PUT ? 200 : 10);
	return r->size ? 200 : 404;
}

static int log_done(void)
{
	char line[] = "3 requests";
	struct iocb write = {
		.aio_lio_opcode = IOCB_CMD_PWRITE,
		.aio_fildes = open("/dev/null", O_WRONLY),
		.aio_buf = (unsigned long)line,
		.aio_nbytes = sizeof(line) - 1,
	}, *writes[] = { &write };
	aio_context_t context = 0;

	return syscall(SYS_io_setup, 1, &context) || syscall(SYS_io_submit, context, 1, writes) != 1;
}

int main(void)
{
	static struct request requests[] = {
		{ 100, GET, "/index.html", 1200 },
		{ 101, PUT, "/upload", 9000 },
		{ 102, GET, "/missing", 0 },
	};

	for (int i = 0; i < 3; i++)
		checksum += handle(&requests[i]);
	return log_done();
}
