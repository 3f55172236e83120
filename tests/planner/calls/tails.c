/* Functions that end in a jump. The program prints each result, in the order of the returns. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __clang__
#define PROBED __attribute__((noinline))
#else
#define PROBED __attribute__((noipa))
#endif
volatile int sink;

PROBED int last(int n) { sink = n; return n + 1000; }
PROBED int middle(int n) { return last(n + 100); }
PROBED int first(int n) { return n & 1 ? middle(n + 10) : n; }
PROBED int apply(int (*f)(int), int n) { return f(n); }
PROBED int number(const char *text) { return strtol(text, 0, 10); }
PROBED size_t length(const char *text) { return strlen(text); }
PROBED __attribute__((cold)) void rarely(void) { sink++; }

PROBED int choose(int n)
{
	switch (n) {
	case 0: return sink + 20;
	case 1: return last(1);
	case 2: rarely(); return 22;
	case 3: return sink * 23;
	case 4: return sink ^ 24;
	case 5: return sink | 25;
	}
	return -1;
}

PROBED int is_odd(int n);
PROBED int is_even(int n) { return n ? is_odd(n - 1) : 1; }
PROBED int is_odd(int n) { return n ? is_even(n - 1) : 0; }

/* Its first instruction is the head of its loop. */
PROBED int drain(volatile int *count)
{
	while (--*count > 0)
		;
	return 9;
}

/* Nothing in the file calls this by name, so no probe can be where it returns to. */
PROBED int hidden(int (*f)(int), int n) { return f(n); }

#define SHOW(call) printf("%s %d\n", #call, (int)call)

int main(void)
{
	int (*volatile through)(int (*)(int), int) = hidden;
	int (*volatile parse)(const char *) = number;
	size_t (*volatile measure)(const char *) = length;
	int (*volatile end)(int) = last;
	volatile int passes = 5, one = 1, two = 2;

	SHOW(first(one));
	SHOW(first(two));
	SHOW(last(two));
	SHOW(apply(end, one));
	SHOW(apply(abs, -two));
	SHOW(parse("41"));
	SHOW(measure("four"));
	for (volatile int n = 0; n < 7; n++)
		sink = 0, SHOW(choose(n));
	SHOW(is_even(two + 4));
	SHOW(drain(&passes));
	SHOW(through(abs, -one));
	SHOW(through(abs, -two));
}
