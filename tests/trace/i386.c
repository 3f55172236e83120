/* A 32-bit program with no libc, for the calls whose layout differs there. */
static long call(long number, long a, long b, long c, long d, long e)
{
	long result;

	asm volatile("int $0x80"
		     : "=a"(result)
		     : "a"(number), "b"(a), "c"(b), "d"(c), "S"(d), "D"(e)
		     : "memory");
	return result;
}

void _start(void)
{
	long status[32], vector[] = {(long)"ab", 2, (long)"cde", 3}, pause[] = {0, 1234};
	char address[16] = {2, 0, 0, 80, 127, 0, 0, 1};
	long connect[] = {-1, (long)address, sizeof(address)};
	long mapping[] = {0xc0000000, 4096, 3, 0x22, -1, 0};
	long argv[] = {(long)"true", (long)"from-32", 0};
	long fd = call(356, (long)"small", 0, 0, 0, 0); /* memfd_create */

	call(146, fd, (long)vector, 2, 0, 0); /* writev */
	call(194, fd, 5, 1, 0, 0); /* ftruncate64 */
	call(197, fd, (long)status, 0, 0, 0); /* fstat64 */
	call(162, (long)pause, 0, 0, 0, 0); /* nanosleep */
	call(102, 3, (long)connect, 0, 0, 0); /* socketcall */
	call(90, (long)mapping, 0, 0, 0, 0); /* mmap */
	call(11, (long)"/bin/true", (long)argv, 0, 0, 0); /* execve */
}
