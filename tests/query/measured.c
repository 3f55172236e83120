/* Calls whose values the tests know.
 *
 *   measured race THREADS HITS   threads draw the tickets 0 to HITS-1; four in a row share a key
 *   measured list                one call for each line of stdin: KEY VALUE, or KEY - for no value
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long next_ticket, tickets;
static cpu_set_t allowed;

__attribute__((noipa)) void measure(int key, long value, unsigned long bits, long *pointer) {}

static void *draw(void *number)
{
	int skip = (long)number % CPU_COUNT(&allowed), cpu = 0;
	cpu_set_t own;

	while (!CPU_ISSET(cpu, &allowed) || skip--)
		cpu++;
	CPU_ZERO(&own);
	CPU_SET(cpu, &own);
	sched_setaffinity(0, sizeof(own), &own);
	for (long ticket; (ticket = __atomic_fetch_add(&next_ticket, 1, __ATOMIC_RELAXED)) < tickets;) {
		/* Under an even key each value is a new maximum, and under an odd one a new minimum. */
		long value = (1L << 40) + ticket;

		measure(ticket / 4, ticket / 4 % 2 ? -value : value, 0, NULL);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_t threads[64];
	char word[32];
	int key;

	if (!strcmp(argv[1], "list")) {
		while (scanf("%d %31s", &key, word) == 2) {
			long value = strtoul(word, NULL, 10);

			measure(key, value, value, strcmp(word, "-") ? &value : NULL);
		}
		return 0;
	}
	tickets = atol(argv[3]);
	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (long n = 0; n < atol(argv[2]); n++)
		pthread_create(&threads[n], NULL, draw, (void *)n);
	for (long n = 0; n < atol(argv[2]); n++)
		pthread_join(threads[n], NULL);
}
