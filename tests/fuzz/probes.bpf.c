/* A seed in perf's dialect: a legacy map, and sections that need prologues. */
#define SEC(name) __attribute__((section(name), used))

struct {
	unsigned int type, key_size, value_size, max_entries;
} counts SEC("maps") = { 2, 4, 8, 4 };

static void *(*lookup)(void *map, void *key) = (void *)1;

struct arguments {
	long long offset;
	unsigned int f_mode;
};

volatile int number;

SEC("opened=do_sys_openat2 dfd how->flags")
int in_registers(void *ctx, int err, int dfd, long flags)
{
	long *count = lookup(&counts, &dfd);

	return count ? __sync_fetch_and_add(count, flags), 0 : number;
}

#ifndef NO_BTF
SEC("args=struct;sought=null_lseek offset file->f_mode")
int in_struct(void *ctx, int err, struct arguments *arguments)
{
	return arguments->offset + arguments->f_mode;
}
#endif

SEC("kprobe/vfs_write+4")
int by_name(void *ctx)
{
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
int VERSION SEC("version") = 0x40400;
