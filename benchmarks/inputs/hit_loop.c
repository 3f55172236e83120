// Calls one function HITS times, and prints the nanoseconds that a call took in the best tenth.
#include <stdio.h>
#include <time.h>

struct owner { long uid; };
struct request { char padding[20]; int id; struct owner *owner; };

__attribute__((noipa)) long handle(struct request *r, int delta) { return r->id + delta; }

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void)
{
	struct owner owner = {100};
	struct request request = {.id = 20, .owner = &owner};
	double best = 1e18;
	for (int part = 0; part < 10; part++) {
		double start = now();
		for (long i = 0; i < HITS / 10; i++)
			handle(&request, -3);
		double spent = now() - start;
		best = spent < best ? spent : best;
	}
	printf("ns %f\n", best / (HITS / 10));
	return 0;
}
