/* Does a program write in tiny pieces? Entry N counts the writes of 2^N to 2^(N+1) - 1 bytes.
 *
 *   bpfload run write_sizes.bpf.c -- ./app
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct syscall_exit { long header[2], result; };

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 32);
	__type(key, __u32);
	__type(value, long);
} log2_bytes SEC(".maps");

SEC("syscalls:sys_exit_write")
int wrote(struct syscall_exit *ctx)
{
	long size = ctx->result, *count;
	__u32 bucket = 0;

	if (size <= 0)
		return 1;
	while (bucket < 31 && size >> (bucket + 1))
		bucket++;
	count = bpf_map_lookup_elem(&log2_bytes, &bucket);
	if (count)
		__sync_fetch_and_add(count, 1);
	return 1;
}
