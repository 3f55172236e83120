/* How long does a function take? Name it when you run this. It must not call itself.
 *
 *   bpfload run function_time.bpf.c --attach enter=./app:parse --attach leave=./app:parse -- ./app
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__type(key, __u32);
	__type(value, __u64);
} entered SEC(".maps");

__u64 calls, total_ns;

SEC("uprobe")
int enter(void *ctx)
{
	__u32 thread = bpf_get_current_pid_tgid();
	__u64 now = bpf_ktime_get_ns();

	bpf_map_update_elem(&entered, &thread, &now, BPF_ANY);
	return 0;
}

SEC("uretprobe")
int leave(void *ctx)
{
	__u32 thread = bpf_get_current_pid_tgid();
	__u64 *start = bpf_map_lookup_elem(&entered, &thread);

	if (!start)
		return 0;
	__sync_fetch_and_add(&calls, 1);
	__sync_fetch_and_add(&total_ns, bpf_ktime_get_ns() - *start);
	bpf_map_delete_elem(&entered, &thread);
	return 0;
}
