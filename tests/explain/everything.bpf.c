/* An object that needs every kind of code that the planner can add. */
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/usdt.bpf.h>

char LICENSE[] SEC("license") = "GPL";

struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __uint(key_size, 4); __uint(value_size, 4); } output SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_STACK_TRACE); __uint(max_entries, 8); __uint(key_size, 4); __uint(value_size, 64); } stacks SEC(".maps");
struct ring { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 16); } ring SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 1); __type(key, int); __array(values, struct ring); } rings SEC(".maps");

SEC("uprobe") int on_entry(void *ctx, int err, long size)
{
	return bpf_perf_event_output(ctx, &output, BPF_F_CURRENT_CPU, &size, sizeof(size));
}

SEC("uprobe") int on_return(void *ctx, int err, long result)
{
	result += bpf_get_stackid(ctx, &stacks, BPF_F_USER_STACK) + bpf_get_func_ip(ctx);
	return bpf_ringbuf_output(&ring, &result, sizeof(result), 0);
}

SEC("usdt") int on_mark(struct pt_regs *ctx)
{
	long value = 0;
	void *chosen = bpf_map_lookup_elem(&rings, &value);

	bpf_usdt_arg(ctx, 0, &value);
	return chosen ? bpf_ringbuf_output(chosen, &value, sizeof(value), 0) : 0;
}
