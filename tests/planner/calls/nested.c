/* Functions that call others. Only those named tame_* may have the kernel's return probe. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
static volatile long sink;

KEPT long leaf(long n) { return n + 1; }
KEPT long tail(long n) { return leaf(n * 2); }
KEPT long tame_calls(long n) { return leaf(n) + tail(n); }
KEPT long tame_formats(long n) { char text[40]; sprintf(text, "%ld", n); return strlen(text) + 1; }
KEPT long tame_sleeps(long n) { usleep(3000); return tame_calls(n) + 1; }
KEPT long tame_ends(long n) { if (n == 2) exit(0); return leaf(n) + 1; }

KEPT long recurses(long n) { long r = n ? recurses(n - 1) : 0; sink = r; return r + 1; }
KEPT long calls_pointer(long (*f)(long)) { return f(1) + 1; }
KEPT long asks_caller(void) { return leaf(1) + (*(char *)__builtin_return_address(0) == -52); }
KEPT long looks_up(void) { return (long)__builtin_return_address(1) >> 44; }
KEPT long is_looked_at(void) { long top = looks_up(); return leaf(0) + !top; }
static int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }
KEPT long sorts(void) { int n[] = {2, 1}; qsort(n, 2, sizeof(int), compare); return n[0]; }

#define LINK(name, next) KEPT long name(long n) { return next(n) + 1; }
#define FOUR(name, next) LINK(name##3, next) LINK(name##2, name##3) LINK(name##1, name##2) LINK(name, name##1)
#define SIXTEEN(name, next) FOUR(name##c, next) FOUR(name##b, name##c) FOUR(name##a, name##b) FOUR(name, name##a)
SIXTEEN(deep5, leaf) SIXTEEN(deep4_, deep5) SIXTEEN(deep3_, deep4_) SIXTEEN(deep2_, deep3_)
SIXTEEN(deep, deep2_)

int main(void)
{
	printf("%ld %ld %ld %ld %ld %ld\n", recurses(99), calls_pointer(leaf), asks_caller(),
	       is_looked_at(), sorts(), deep(0));
	for (long n = 0;; n++)
		printf("%ld %ld %ld\n", tame_formats(n * 1000), tame_sleeps(n), tame_ends(n));
}
