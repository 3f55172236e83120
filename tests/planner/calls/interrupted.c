/* Two faults in peek(), in a thread whose handler runs on the main thread's higher stack. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

int peek(volatile int *p);
static int *page, five = 5, seen;
static sigjmp_buf out;

static void on_fault(int number)
{
	if (seen)
		siglongjmp(out, 1);
	seen = peek(&five);
	mprotect(page, 4096, PROT_READ);
}

static void *faulting(void *room)
{
	sigaltstack(&(stack_t){.ss_sp = room, .ss_size = 1 << 17}, 0);
	int read = peek(page);
	if (!sigsetjmp(out, 1))
		peek(0);
	printf("%d %d", read, seen);
	return 0;
}

int main(void)
{
	char room[1 << 17];
	pthread_t thread;

	page = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault, .sa_flags = SA_ONSTACK}, 0);
	pthread_create(&thread, 0, faulting, room);
	pthread_join(thread, 0);
}
