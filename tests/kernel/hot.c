/* A function with a USDT probe. */
#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>

volatile unsigned short app_tick_semaphore __attribute__((section(".probes"), visibility("hidden")));

long hot(long number)
{
	if (app_tick_semaphore)
		DTRACE_PROBE(app, tick);
	return number + 1;
}

int hot_semaphore(void)
{
	return app_tick_semaphore;
}
