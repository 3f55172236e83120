#define _SDT_HAS_SEMAPHORES 1
#include <stdio.h>
#include <sys/sdt.h>

struct job { long size; const char *name; unsigned flags : 3; };
volatile unsigned short shop_done_semaphore __attribute__((section(".probes")));
long total;

__attribute__((noipa)) long finish(long size) { return total += size; }

__attribute__((noipa)) long work(struct job *job)
{
	if (job->size < 0)
		return 0;
	STAP_PROBE1(shop, done, total);
	return finish(job->size);
}

int main(void)
{
	struct job job = { 3, "first", 5 };

	while (getchar() != EOF)
		work(&job);
	return 0;
}
