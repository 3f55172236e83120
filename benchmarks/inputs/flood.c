// Calls a function as often as its argument says, and as fast as it can.
#include <stdlib.h>
#include <string.h>

static const char *const paths[] = {"/", "/index.html", "/static/logo.png", "/api/users/4242"};

// Saving a register makes it start with a push, which the kernel need not single-step.
__attribute__((noipa)) long handle(long n, const char *path)
{
#ifdef __x86_64__
	asm volatile("" ::: "rbx");
#endif
	return n;
}

int main(int argc, char **argv)
{
	// bpftrace cannot read a page that the program has yet to touch.
	if (strlen(*(const char *const volatile *)paths) != 1)
		return 1;
	for (long n = 0, count = atol(argv[1]); n < count; n++)
		handle(n, paths[n % 4]);
	return 0;
}
