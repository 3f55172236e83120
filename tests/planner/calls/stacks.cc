// Each case ends calls in a way that a replaced return address would break. argv[1] picks one.
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <execinfo.h>
#include <pthread.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define PROBED extern "C" __attribute__((noipa))
static volatile long sink;

PROBED int risky(int n)
{
	if (n % 3 == 2)
		throw n;
	return 7 * n;
}

// Its only way back after an exception is a handler, which gcc puts in a cold piece.
PROBED int shielded(int n)
{
	try {
		return risky(n) + 1;
	} catch (int thrown) {
		return -thrown;
	}
}

static void exceptions()
{
	int sum = 0, caught = 0;
	for (int n = 0; n < 5; n++)
		try {
			sum += risky(n);
		} catch (int) {
			caught++;
		}
	printf("%d %d\n", sum, caught);
}

static void handlers()
{
	for (int n = 1; n < 4; n++)
		printf("%d ", shielded(n));
}

struct Witness {
	~Witness() { printf("cleaned "); }
};

PROBED long quits(long n)
{
	if (n)
		pthread_exit((void *)n);
	return 5;
}

static void thread_exit()
{
	for (long n = 0; n < 2; n++) {
		pthread_t thread;
		void *result;
		pthread_create(&thread, 0, [](void *n) { Witness w; return (void *)quits((long)n); }, (void *)n);
		pthread_join(thread, &result);
		printf("%ld ", (long)result);
	}
}

static ucontext_t scheduler, fibers[3];

PROBED int yields(int n)
{
	swapcontext(&fibers[n], &scheduler);
	return n + 100;
}

static void *resume_all(void *)
{
	for (auto &fiber : fibers)
		swapcontext(&scheduler, &fiber);
	return 0;
}

// They start on one thread, and end on another.
static void migrating_fibers()
{
	static char stacks[3][1 << 16];
	for (int n = 0; n < 3; n++) {
		getcontext(&fibers[n]);
		fibers[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
		fibers[n].uc_link = &scheduler;
		makecontext(&fibers[n], (void (*)())(void (*)(int))[](int n) { printf("%d ", yields(n)); }, 1, n);
	}
	resume_all(0);
	pthread_t thread;
	pthread_create(&thread, 0, resume_all, 0);
	pthread_join(thread, 0);
}

static jmp_buf escape;

PROBED int leaps(int n)
{
	if (n == 1)
		longjmp(escape, 1);
	return n;
}

static void long_jump()
{
	for (volatile int n = 0; n < 3; n++)
		if (!setjmp(escape))
			printf("%d ", leaps(n));
}

// It calls nothing, and so would otherwise get the kernel's probe.
PROBED int sees_caller(char *near)
{
	return labs((char *)__builtin_return_address(0) - near) < 4096;
}

static void caller()
{
	printf("%d", sees_caller((char *)caller));
}

PROBED int descends(int n)
{
	sink = n > 1 ? descends(n - 1) : 0;
	return sink + 1;
}

static void recursion()
{
	printf("%d", descends(300));
}

PROBED int forks()
{
	return fork() ? 1 : 2;
}

static void child()
{
	if (forks() == 2)
		_exit(0);
	wait(0);
}

// A leaf, in a program whose signal handler walks the stack.
PROBED int faults(volatile int *nowhere)
{
	return *nowhere;
}

static void signal_handler()
{
	signal(SIGSEGV, [](int) {
		void *frames[64];
		printf("%d", backtrace(frames, 64));
		exit(0);
	});
	sink = faults(0);
}

int main(int, char **argv)
{
#define CASE(name) if (!strcmp(argv[1], #name)) name();
	CASE(exceptions) CASE(handlers) CASE(thread_exit) CASE(migrating_fibers) CASE(long_jump)
	CASE(caller) CASE(recursion) CASE(child) CASE(signal_handler)
}
