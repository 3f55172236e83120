/* Which programs does a script start, and how often? The struct below is relocated by CO-RE.
 *
 *   bpfload run execs.bpf.c -- ./configure
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

struct linux_binprm {
	const char *filename;
} __attribute__((preserve_access_index));

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__type(key, char[128]);
	__type(value, long);
} started SEC(".maps");

SEC("raw_tp/sched_process_exec")
int on_exec(struct bpf_raw_tracepoint_args *ctx)
{
	struct linux_binprm *binary = (void *)ctx->args[2];
	char path[128] = "";
	long zero = 0, *count;

	bpf_probe_read_kernel_str(path, sizeof(path), BPF_CORE_READ(binary, filename));
	bpf_map_update_elem(&started, path, &zero, BPF_NOEXIST);
	count = bpf_map_lookup_elem(&started, path);
	if (count)
		__sync_fetch_and_add(count, 1);
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
