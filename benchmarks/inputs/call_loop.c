// Calls the function that is named CALLS times, and prints the nanoseconds that a call took in the
// best tenth. Each function is there for the instructions that gcc starts it with.
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

struct request { long id; };
#define PROBED __attribute__((noipa))

PROBED long loads(struct request *r) { return r->id; }             // mov, ret
PROBED long tests(struct request *r) { return r ? loads(r) : 0; }  // test, je
PROBED long saves(struct request *r) { return loads(r) + r->id; }  // push

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv)
{
	long (*function)(struct request *) =
		!strcmp(argv[1], "tests") ? tests : !strcmp(argv[1], "saves") ? saves : loads;
	struct request request = {.id = 20};
	double best = 1e18;
#ifdef HANDLES_SIGNALS
	signal(SIGPIPE, SIG_IGN);
#endif
	for (int part = 0; part < 10; part++) {
		double start = now();
		for (long i = 0; i < CALLS / 10; i++)
			function(&request);
		double spent = now() - start;
		best = spent < best ? spent : best;
	}
	printf("ns %f\n", best / (CALLS / 10));
	return 0;
}
