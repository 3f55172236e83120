/* Which files are opened for writing? The section names the kernel's own variables.
 *
 *   bpfload run kernel_opens.bpf.c -- make install
 */
#include <linux/bpf.h>
#include <linux/fcntl.h>
#include <bpf/bpf_helpers.h>

struct args {
	long flags;
	char path[128];
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__type(key, char[128]);
	__type(value, long);
} written SEC(".maps");

long unreadable;

SEC("args=struct;open=do_sys_openat2 flags=how->flags path=filename:ustring")
int on_open(void *ctx, int err, struct args *args)
{
	long zero = 0, *count;

	if (err) {
		__sync_fetch_and_add(&unreadable, 1);
		return 0;
	}
	if ((args->flags & O_ACCMODE) == O_RDONLY)
		return 0;
	bpf_map_update_elem(&written, args->path, &zero, BPF_NOEXIST);
	count = bpf_map_lookup_elem(&written, args->path);
	if (count)
		__sync_fetch_and_add(count, 1);
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
