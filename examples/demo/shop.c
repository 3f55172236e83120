/* An ordinary program, which knows nothing of BPF. At -O2, charge() is inlined at each call. */
#include <stdio.h>

struct order {
	char item[16];
	int price;
};

static struct order orders[] = { { "tea", 3 }, { "cake", 5 }, { "tea", 3 }, { "refund", -5 } };
volatile long till;

static inline void charge(const struct order *order)
{
	till += order->price;
}

__attribute__((noinline)) void serve(const struct order *order)
{
	charge(order);
}

__attribute__((noinline)) void serve_two(const struct order *first, const struct order *second)
{
	charge(first);
	charge(second);
}

int main(int argc, char **argv)
{
	serve(&orders[0]);
	serve_two(&orders[1], &orders[2]);
	serve(&orders[3]);
	if (argc == 1)	/* any argument keeps it quiet */
		printf("shop: the till holds %ld\n", till);
	return 0;
}
