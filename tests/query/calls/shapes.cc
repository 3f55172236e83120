// Each thread makes one call of `serve`, whose callees have every shape that a tree must get right.
#include <pthread.h>
#include <setjmp.h>
#ifndef AT_ONCE
#define AT_ONCE 3 // threads
#endif
#define CALLED extern "C" __attribute__((weak, noinline))

static thread_local jmp_buf rescue;
static pthread_barrier_t together;
static volatile int sink;

CALLED int leaf(int n) { return n + 1; }
CALLED int factorial(int n)
{
	int rest = n > 1 ? factorial(n - 1) : 1;
	sink = rest;
	return n * rest;
}
CALLED int doubled(int n) { return leaf(2 * n); } // a tail call
CALLED int thrower(int n) { throw n; }
CALLED int passer(int n) { return thrower(n) + 1; }
CALLED int catcher(int n)
{
	try {
		return passer(n);
	} catch (int thrown) {
		return leaf(thrown) + 100;
	}
}
CALLED int jumper(int n) { longjmp(rescue, n); }
CALLED int bystander(int n) { return jumper(n) + 1; }
CALLED int lander(int n)
{
	if (setjmp(rescue) == 0)
		return bystander(n);
	return leaf(7) + 200;
}
CALLED int serve(int id)
{
	pthread_barrier_wait(&together); // so that the threads' calls overlap
	int sum = factorial(5);
	sum += catcher(id);
	sum += lander(id);
	sink = sum;
	return doubled(sum);
}

static void *run(void *id)
{
	leaf(-1); // outside any root
	serve((long)id);
	return (void *)(long)leaf(-2);
}

int main(int count, char **)
{
	if (count > 1)
		return passer(9); // which nobody catches
	pthread_t threads[3];
	pthread_barrier_init(&together, nullptr, AT_ONCE);
	for (long first = 0; first < 3; first += AT_ONCE) {
		for (long id = first; id < first + AT_ONCE; id++)
			pthread_create(&threads[id], nullptr, run, (void *)(id + 1));
		for (long id = first; id < first + AT_ONCE; id++)
			pthread_join(threads[id], nullptr);
	}
}
