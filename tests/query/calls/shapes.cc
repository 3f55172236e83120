// Each thread makes one call of `serve`, whose callees have every shape that a tree must get right.
#include <pthread.h>
#include <setjmp.h>
#include <stdexcept>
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

int main()
{
	pthread_t threads[3];
	pthread_barrier_init(&together, nullptr, 3);
	for (long id = 0; id < 3; id++)
		pthread_create(&threads[id], nullptr, run, (void *)(id + 1));
	for (pthread_t thread : threads)
		pthread_join(thread, nullptr);
}
