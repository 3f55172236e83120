/* A seed for debug info. It is never run. */
struct request {
	int id;
	unsigned int urgent : 1;
	enum { GET, PUT } method;
	union {
		const char *path;
		short halves[2][2];
	};
	struct request *next;
};

struct pair {
	long first, second;
};

volatile long total;

static inline __attribute__((always_inline)) void charge(const struct request *request, int price)
{
	total += price * request->id;
}

__attribute__((noinline)) void note(long value)
{
	total = value;
}

__attribute__((noinline)) long handle(struct request *request, struct pair pair, int count)
{
	char scratch[8] = { count };

	for (int turn = 0; turn < count; turn++) {
		charge(request, turn + 1);
		note(pair.first + (long)scratch);
	}
	__asm__("990: nop\n.pushsection .note.stapsdt, \"\", %note\n.long 8, 992f - 991f, 3\n"
		".asciz \"stapsdt\"\n991: .quad 990b, 0, 0\n.asciz \"shop\", \"sold\", \"-4@$5\"\n"
		"992: .balign 4\n.popsection");
	return pair.second;
}

void _start(void)
{
	handle((struct request *)total, (struct pair){ total, total }, total);
	note(1);
}
