// Fibers that take turns on one stack, which is copied out and in, as greenlet and libco do.
// Each call returns 1000 more than it was given. With ALIKE, nothing on the way to a call tells
// the fibers apart. With JUMPS, the program could also have abandoned a call.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#define FIBERS 3
#define ROUNDS 4
#define PROBED __attribute__((noipa))

static char stack[1 << 15], saved[FIBERS][sizeof stack];
static ucontext_t scheduler, fibers[FIBERS];
static volatile int current, next, sum;
static volatile char *lent;

PROBED int waits(int n)
{
	swapcontext(&fibers[current], &scheduler);
	if (lent)
		*lent = n + 1;
	return n + 1000;
}

PROBED int lingers(int n)
{
	swapcontext(&fibers[current], &scheduler);
	return n + 2000;
}

PROBED int forwards(int n) { return waits(n + 1000); }

static int (*volatile callees[FIBERS])(int) = {waits, lingers, forwards};

// Its frame lies between a call and what tells its fiber, and it changes during the call.
PROBED void from_afar(void)
{
	volatile char room[500] = {0};
	lent = room;
	sum = waits(next++) + room[400];
}

static void run(int id)
{
#if defined ALIKE
	for (;;)
		sum = waits(next++);
#elif defined AFAR
	for (volatile int own = id;;)
		from_afar();
#else
	for (int round = 0;; round++)
		sum = callees[id](10 * id + round);
#endif
}

int main(void)
{
#ifdef JUMPS
	static jmp_buf never;
	setjmp(never);
#endif
	for (int turn = 0; turn <= ROUNDS; turn++)
		for (current = 0; current < FIBERS; current++) {
			ucontext_t *fiber = &fibers[current];
			if (turn)
				memcpy(stack, saved[current], sizeof stack);
			else {
				memset(stack, 0, sizeof stack);
				getcontext(fiber);
				fiber->uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack - 4096};
				makecontext(fiber, (void (*)())run, 1, current);
			}
			swapcontext(&scheduler, fiber);
			memcpy(saved[current], stack, sizeof stack);
			printf("%d ", sum);
		}
}
