/* Makes one call of each function, with the values that test_step.py gives the interpreter. */
#include <sys/sdt.h>
#include <fcntl.h>
#include <unistd.h>

enum colour { RED, GREEN };
struct pair { int left, right; };
struct order {
	long id;
	enum colour colour;
	const char *path;
	char code[6];
	unsigned low : 3;
	int high : 9;
	struct order *next;
	int count;
	const char **words;
};
long total = 40;
__thread int mine = -9;
volatile long sink;

__attribute__((noinline, used)) long
handle(struct order *o, signed char small, struct pair pair, long d, long e, long f, long seventh)
{
	STAP_PROBE2(shop, order, o->path, small);
	sink = o->id + small + pair.left + pair.right + d + e + f + seventh + total + mine;
	o->id++;
	return sink - 100;
}

int main(int argc, char **argv)
{
	long (*volatile call)(struct order *, signed char, struct pair, long, long, long, long) = handle;
	const char *words[] = {"ls", "-l"};
	struct order next = {.id = 8}, first = {7, GREEN, "/up", "ab", 5, -200, &next, 2, words};

	call(&first, -3, (struct pair){1, -2}, 4, 5, 6, 77);
	faccessat(-5, (char[]){"/no/file"}, 4, 0);
	if (argc > 1)
		execl("/bin/true", "true", NULL);
	return 0;
}
