// Picks the seeks to a multiple of three, on files that are open for writing.
#define SEC(name) __attribute__((section(name), used))
#define FMODE_WRITE 2

static long (*trace_printk)(const char *format, int size, ...) = (void *)6;

SEC("seek=null_lseek file->f_mode offset")
int pick(void *ctx, int err, unsigned mode, long offset)
{
	char format[] = "picked %ld\n";
	if (err || !(mode & FMODE_WRITE) || (unsigned long)(offset + 300) % 3)
		return 0;
	trace_printk(format, sizeof format, offset);
	return 1;
}

char _license[] SEC("license") = "GPL";
int _version SEC("version") = 0x60100;
