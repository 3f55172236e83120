/* Functions with a stack protector, whose epilogues differ. Prints each call that returns. */
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define KEPT __attribute__((noinline, noipa, weak))
static jmp_buf back;

KEPT long use(volatile char *text, long n) { text[0] = n; return n * 3; }
KEPT long small(long n) { char text[16]; return use(text, n) + 1; }
KEPT int narrow(long n) { char text[16]; int kept = use(text, n) - 50; use(text, 0); return kept; }
KEPT long large(long n) { char text[4096]; return use(text, n) + n; }
KEPT long varying(long n) { char text[n + 1]; return use(text, n) + n; }
KEPT long crowded(long n)
{
	char text[16];
	long a = use(text, n), b = use(text, a), c = use(text, b), d = use(text, c), e = use(text, d);
	return use(text, e) ^ a ^ b ^ c ^ d ^ e ^ n;
}
KEPT long thrown(long n) { char text[16]; if (n == 2) longjmp(back, 1); return use(text, n) + 2; }
KEPT long smashes(long n) { char text[16]; memset(text, 1, n); return use(text, n); }

static void leave(int number) { fflush(stdout); _exit(0); }
#define SHOW(function) printf(#function " %ld %ld\n", n, (long)function(n))

int main(void)
{
	signal(SIGABRT, leave);
	for (volatile long n = 1; n < 5; n++) {
		SHOW(small), SHOW(narrow), SHOW(large), SHOW(varying), SHOW(crowded), SHOW(smashes);
		if (!setjmp(back))
			SHOW(thrown);
	}
	smashes(32);
	return 1;
}
