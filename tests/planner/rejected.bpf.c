// Each program is rejected for one reason, on the line that ends with its name.
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

char LICENSE[] SEC("license") = "GPL";

struct pair { __u64 a, b; };
struct locked { struct bpf_spin_lock lock; int n; };

#define MAP(name, kind, value_type) struct { \
	__uint(type, kind); __uint(max_entries, 4); __type(key, __u32); __type(value, value_type); \
} name SEC(".maps")

MAP(counts, BPF_MAP_TYPE_HASH, __u64);
MAP(pairs, BPF_MAP_TYPE_HASH, struct pair);
MAP(locks, BPF_MAP_TYPE_HASH, struct locked);
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096); } events SEC(".maps");

const volatile int setting = 1;
char table[16] SEC(".data.table");

SEC("raw_tp/sys_enter") int unchecked_lookup(void *ctx)
{
	__u32 key = 0;
	__u64 *count = bpf_map_lookup_elem(&counts, &key);
	*count += 1; // unchecked_lookup
	return 0;
}

SEC("raw_tp/sys_enter") int unchecked_reserve(void *ctx)
{
	struct pair *event = bpf_ringbuf_reserve(&events, sizeof *event, 0);
	event->a = 1; // unchecked_reserve
	bpf_ringbuf_submit(event, 0);
	return 0;
}

SEC("raw_tp/sys_enter") int unchecked_argument(void *ctx)
{
	__u32 key = 0;
	struct pair *pair = bpf_map_lookup_elem(&pairs, &key);
	bpf_get_current_comm(pair, sizeof *pair); // unchecked_argument
	return 0;
}

SEC("raw_tp/sys_enter") int direct_read(void *ctx)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	return task->pid; // direct_read
}

SEC("raw_tp/sys_enter") int past_value(void *ctx)
{
	__u32 key = 0;
	__u64 *count = bpf_map_lookup_elem(&counts, &key);
	return count ? count[2] : 0; // past_value
}

SEC("raw_tp/sys_enter") int unbounded_index(struct bpf_raw_tracepoint_args *ctx)
{
	return table[(__u32)ctx->args[1]]; // unbounded_index
}

SEC("raw_tp/sys_enter") int negative_index(struct bpf_raw_tracepoint_args *ctx)
{
	long index = ctx->args[1];
	if (index >= 16)
		return 0;
	return table[index]; // negative_index
}

SEC("raw_tp/sys_enter") int unbounded_size(struct bpf_raw_tracepoint_args *ctx)
{
	char buffer[16] = {};
	return bpf_probe_read_user(buffer, ctx->args[1], 0); // unbounded_size
}

SEC("raw_tp/sys_enter") int past_stack(void *ctx)
{
	char name[8];
	return bpf_get_current_comm(name, 64); // past_stack
}

SEC("raw_tp/sys_enter") int past_record(void *ctx)
{
	struct pair *event = bpf_ringbuf_reserve(&events, 8, 0);
	if (!event)
		return 0;
	event->b = 1; // past_record
	bpf_ringbuf_submit(event, 0);
	return 0;
}

SEC("raw_tp/sys_enter") int leaked_record(void *ctx)
{
	struct pair *event = bpf_ringbuf_reserve(&events, sizeof *event, 0); // leaked_record
	if (event)
		event->a = 1;
	return 0;
}

SEC("raw_tp/sys_enter") int endless_loop(struct bpf_raw_tracepoint_args *ctx)
{
	for (;;) asm volatile(""); // endless_loop
}

SEC("kprobe/vfs_read") int past_context(__u64 *ctx)
{
	return ctx[100]; // past_context
}

SEC("socket") int wrong_helper(void *ctx)
{
	return bpf_xdp_adjust_head(ctx, 0); // wrong_helper
}

SEC("raw_tp/sys_enter") int number_for_pointer(void *ctx)
{
	return bpf_map_delete_elem(&counts, (void *)7); // number_for_pointer
}

SEC("raw_tp/sys_enter") int wrong_map(void *ctx)
{
	__u64 value = 0;
	return bpf_ringbuf_output(&counts, &value, sizeof value, 0); // wrong_map
}

SEC("raw_tp/sys_enter") int constant_written(void *ctx)
{
	*(volatile int *)&setting = 2; // constant_written
	return 0;
}

SEC("xdp") int unchecked_packet(struct xdp_md *ctx)
{
	return *(__u8 *)(long)ctx->data & 1; // unchecked_packet
}

SEC("cgroup_skb/ingress") int wrong_verdict(void *ctx)
{
	return 7; // wrong_verdict
}

SEC("raw_tp/sys_enter") int extra_parameter(void *ctx, long second)
{
	return second > 3; // extra_parameter
}

SEC("raw_tp/sys_enter") int pointer_arithmetic(void *ctx)
{
	return (long)ctx * 3; // pointer_arithmetic
}

SEC("raw_tp/sys_enter") int misaligned(void *ctx)
{
	__u64 words[2] = {};
	char *byte = (char *)words;
	asm volatile("" : "+r"(byte) :: "memory");
	return *(volatile __u32 *)(byte + 1); // misaligned
}

SEC("tc") int lock_kept(void *ctx)
{
	__u32 key = 0;
	struct locked *value = bpf_map_lookup_elem(&locks, &key);
	if (value)
		bpf_spin_lock(&value->lock);
	return 0; // lock_kept
}

static __noinline int roomy(void)
{
	char name[400];
	return bpf_get_current_comm(name, sizeof name);
}

SEC("raw_tp/sys_enter") int deep_stack(void *ctx)
{
	char name[400];
	return bpf_get_current_comm(name, sizeof name) + roomy();
}

static __noinline long fibonacci(long n)
{
	return n < 2 ? n : fibonacci(n - 1) * fibonacci(n - 2) - 1;
}

SEC("raw_tp/sys_enter") int recursion(struct bpf_raw_tracepoint_args *ctx)
{
	return fibonacci(ctx->args[1]);
}

struct task_struct___future { int no_such_member; } __attribute__((preserve_access_index));

SEC("raw_tp/sys_enter") int missing_member(void *ctx)
{
	return bpf_core_field_size(struct task_struct___future, no_such_member); // missing_member
}

SEC("iter/task") int unchecked_context(struct bpf_iter__task *ctx)
{
	return ctx->task->pid == 1; // unchecked_context
}
