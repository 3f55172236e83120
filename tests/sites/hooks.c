/* Passes known values to system calls, marks and functions, as argv[1] says. */
#define _GNU_SOURCE
#define _SDT_HAS_SEMAPHORES 1
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sdt.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noinline, used, optimize("no-ipa-cp")))
#define SEMAPHORE(name) volatile unsigned short name __attribute__((section(".probes")))

struct order {
	int id;
	const char *item;
};

SEMAPHORE(shop_sale_semaphore);
SEMAPHORE(shop_refund_semaphore);
SEMAPHORE(bank_sale_semaphore);
volatile long till = 40, sink;

static void system_calls(void)
{
	struct timespec nap = {0, 12345};
	char path[] = "/no/such/file", data[] = "abcdef";
	char *words[] = {path, data, NULL};

	syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_NOFOLLOW, 0640);
	syscall(SYS_write, -7, data, 3);
	syscall(SYS_nanosleep, &nap, NULL);
	syscall(SYS_execve, path, words, NULL);
}

static void cold_page(void)
{
	int file = memfd_create("cold", 0);

	sink = write(file, "/never/touched", 15);
	syscall(SYS_chdir, mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0));
}

static void family(void)
{
	pid_t child = fork();

	if (!child) {
		prctl(PR_SET_NAME, "renamed");
		execl("/bin/true", "true", NULL);
	}
	wait(NULL);
	printf("%d\n", child);
}

KEPT void sell(struct order *order, signed char change, double price)
{
	if (shop_sale_semaphore)
		DTRACE_PROBE4(shop, sale, order->item, change, price, order);
}

static void marks(void)
{
	sell(&(struct order){1, "tea"}, -3, 2.5);
	sell(&(struct order){2, "cake"}, 4, -0.25);
	DTRACE_PROBE1(shop, refund, till);
	DTRACE_PROBE1(shop, refund, -5L);
	DTRACE_PROBE(bank, sale);
	printf("%d\n", shop_refund_semaphore != 0);
}

KEPT long ten(long a, const char *b, int c, long d, long e, long f, long g, long h, long i, long j)
{
	return sink = a + b[0] + c + d + e + f + g + h + i + j;
}

KEPT void several(int count, ...)
{
	va_list rest;

	va_start(rest, count);
	while (count--)
		sink += va_arg(rest, long);
}

KEPT void spin(void)
{
	clock_t start = clock(); /* the time before the execve counts too */

	while (clock() - start < CLOCKS_PER_SEC / 2)
		for (int i = 0; i < 1000000; i++)
			sink++;
}

int main(int count, char **words)
{
	if (!strcmp(words[1], "calls"))
		system_calls();
	if (!strcmp(words[1], "cold"))
		cold_page();
	if (!strcmp(words[1], "family"))
		family();
	if (!strcmp(words[1], "marks"))
		marks();
	if (!strcmp(words[1], "spin"))
		spin();
	if (!strcmp(words[1], "arguments")) {
		ten(till - 39, words[1], -3, 4, 5, 6, 7, 8, 9, 10);
		several(9, 11L, 12L, 13L, 14L, 15L, 16L, 17L, 18L, 19L);
	}
}
