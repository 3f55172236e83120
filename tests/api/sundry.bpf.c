/* Has one of everything that gives a JSON row: an event, an entry, a stack, a variable, an extern. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define MAP(name, kind, entries, ...) \
	struct { __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, entries); __VA_ARGS__; } \
	name SEC(".maps")

struct key { int user_stack; };
MAP(stacks, STACK_TRACE, 64, __uint(key_size, 4); __uint(value_size, 64));
MAP(seen, HASH, 64, __type(key, struct key); __type(value, int));
MAP(out, PERF_EVENT_ARRAY, 0, __uint(key_size, 4); __uint(value_size, 4));

extern int LINUX_KERNEL_VERSION __kconfig;
int version;

SEC("uprobe")
int note(void *ctx)
{
	struct key key = { bpf_get_stackid(ctx, &stacks, BPF_F_USER_STACK) };
	int one = 1;

	version = LINUX_KERNEL_VERSION;
	bpf_perf_event_output(ctx, &out, BPF_F_CURRENT_CPU, &key, sizeof(key));
	return bpf_map_update_elem(&seen, &key, &one, BPF_ANY);
}

char LICENSE[] SEC("license") = "GPL";
