/* Which blocks from malloc were never freed? It prints each one's address and size.
 * Blocks that go through calloc or realloc are not followed.
 *
 *   bpfload run leaks.bpf.c -- ./app
 */
#include <linux/bpf.h>
#include <linux/ptrace.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

struct block {
	__u64 pid;
	void *address;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__type(key, __u32);
	__type(value, __u64);
} asking SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1 << 18);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, struct block);
	__type(value, __u64);
} live SEC(".maps");

SEC("uprobe/libc.so.6:malloc")
int BPF_KPROBE(ask, __u64 size)
{
	__u32 thread = bpf_get_current_pid_tgid();

	bpf_map_update_elem(&asking, &thread, &size, BPF_ANY);
	return 0;
}

SEC("uretprobe/libc.so.6:malloc")
int BPF_KRETPROBE(get, void *address)
{
	struct block block = { bpf_get_current_pid_tgid() >> 32, address };
	__u32 thread = bpf_get_current_pid_tgid();
	__u64 *size = bpf_map_lookup_elem(&asking, &thread);

	if (size && address)
		bpf_map_update_elem(&live, &block, size, BPF_ANY);
	bpf_map_delete_elem(&asking, &thread);
	return 0;
}

SEC("uprobe/libc.so.6:free")
int BPF_KPROBE(give_back, void *address)
{
	struct block block = { bpf_get_current_pid_tgid() >> 32, address };

	bpf_map_delete_elem(&live, &block);
	return 0;
}
