/* Handles four requests, and then calls tick() as often as each of THREADS threads is told to.
 *
 *     requests [TICKS [THREADS]]
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/sdt.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

enum method { GET, PUT };

struct request {
	long id;
	enum method method;
	const char *path;
	unsigned size;
	short codes[3];
	struct request *next;
	int (*reply)(void);
};

volatile long sink;

KEPT int accept_it(void) { return 200; }
KEPT int refuse_it(void) { return -2; }
KEPT void tick(long n) { sink = n; }

KEPT int handle(struct request *r)
{
	long blocks = (r->size + 511) / 512;

	STAP_PROBE1(shop, served, r->id);
	tick(-blocks); /* the line of the blocks */
	return r->reply() + (int)(sink & 0);
}

static void *ticks(void *count)
{
	for (long n = 0; n < (long)count; n++)
		tick(n);
	return NULL;
}

int main(int argc, char **argv)
{
	static struct request all[] = {
		{ 1, GET, "/index.html", 1200, { 1, -2, 3 }, NULL, accept_it },
		{ 2, PUT, "/upload", 9000, { 4, 5, 6 }, &all[0], accept_it },
		{ 3, GET, "/\033[2Jgone\n", 0, { 7, 8, 9 }, &all[1], refuse_it },
		{ 4, GET, NULL, 5000, { 0, 0, 0 }, (void *)8, refuse_it },
	};
	char path[] = "/nowhere/at/all"; /* on a page that has been touched */
	pthread_t threads[8];
	int count = argc > 2 ? atoi(argv[2]) : 1;

	for (int i = 0; i < 4; i++)
		sink += handle(&all[i]);
	close(open(path, O_RDONLY));
	for (int i = 0; i < count; i++)
		pthread_create(&threads[i], NULL, ticks, (void *)(argc > 1 ? atol(argv[1]) : 0));
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	return 0;
}
