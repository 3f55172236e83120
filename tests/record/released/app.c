/* The recorded program. It does without libc, so that it is small enough to be kept. */
#define NOINLINE __attribute__((noipa))

static volatile long sink;

static inline void call(long number, const void *argument)
{
	__asm__ volatile("syscall" : "+a"(number) : "D"(argument), "S"(0) : "rcx", "r11", "memory");
}

NOINLINE void spin(int turn)
{
	for (int i = 0; i < 3000000; i++)
		sink += turn;
}

NOINLINE void nap(long milliseconds)
{
	long time[2] = { 0, milliseconds * 1000000 };

	call(35, time);
}

NOINLINE void work(void)
{
	for (int turn = -1; turn < 2; turn++) {
		spin(turn);
		nap(turn ? 10 : 100);
	}
}

void _start(void)
{
	work();
	call(60, 0);
}
