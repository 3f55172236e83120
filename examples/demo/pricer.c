/* A live program for test_pricer.py. For each quantity on its input, it prints a price in cents. */
#include <stdio.h>

__attribute__((noinline)) long price(long quantity)
{
	long gross = 250 * quantity;
	long discount = quantity >= 100 ? gross / 10 : 0;

	return gross - discount;
}

int main(void)
{
	long quantity;

	while (scanf("%ld", &quantity) == 1) {
		printf("%ld\n", price(quantity));
		fflush(stdout);
	}
	return 0;
}
