#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

#define MAP(name, kind, entries, ...)                                                 \
	struct { __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, entries); __VA_ARGS__; } \
	name SEC(".maps")

struct who { int pid; char name[8]; };
struct totals { long sum; unsigned count; };
struct prefix { unsigned length; unsigned char address[4]; };
struct locked { struct bpf_spin_lock lock; int count; };
struct inner { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1); __type(key, int); __type(value, int); };

MAP(table, HASH, 4, __type(key, struct who); __type(value, struct totals));
MAP(large, HASH, 200000, __type(key, unsigned); __type(value, long));
MAP(array, ARRAY, 4, __type(key, unsigned); __type(value, int));
MAP(per_cpu, PERCPU_ARRAY, 2, __type(key, unsigned); __type(value, int));
MAP(untyped, HASH, 4, __uint(key_size, 4); __uint(value_size, 3));
MAP(queue, QUEUE, 3, __type(value, int));
MAP(stack, STACK, 3, __type(value, int));
MAP(bloom, BLOOM_FILTER, 100, __type(value, int));
MAP(routes, LPM_TRIE, 4, __uint(map_flags, BPF_F_NO_PREALLOC); __type(key, struct prefix); __type(value, int));
MAP(locks, ARRAY, 1, __type(key, int); __type(value, struct locked));
MAP(odd_key, ARRAY, 1, __type(key, struct { int n; }); __type(value, int));
MAP(ring, RINGBUF, 100000);
MAP(output, PERF_EVENT_ARRAY, 0, __type(key, int); __type(value, int));
struct inner first SEC(".maps");
MAP(outer, HASH_OF_MAPS, 4, __type(key, int); __array(values, struct inner)) = {.values = {[1] = &first}};
MAP(jumps, PROG_ARRAY, 4, __uint(key_size, 4); __uint(value_size, 4));

const volatile int factor = 1;
int offset = 100;
struct totals seen;

SEC("raw_tp") int record(__u64 *args)
{
	struct who who = {args[0], "abc"};
	struct totals totals = {args[1] * factor + offset, 1};
	int one = 1, value = args[1], *mine = bpf_map_lookup_elem(&per_cpu, &one);

	if (mine)
		*mine += value;
	seen = totals;
	bpf_map_push_elem(&queue, &value, 0);
	return bpf_map_update_elem(&table, &who, &totals, BPF_ANY);
}

SEC("raw_tp") int nested(__u64 *args)
{
	int key = args[0], zero = 0, *value;
	void *inner = bpf_map_lookup_elem(&outer, &key);

	return inner && (value = bpf_map_lookup_elem(inner, &zero)) ? *value : 99;
}

SEC("raw_tp") int jump(void *ctx) { bpf_tail_call(ctx, &jumps, 2); return 1; }
SEC("raw_tp") int landing(void *ctx) { return 42; }

/* The verifier accepts this only if the map was created with its BTF. */
SEC("tc") int lock(struct __sk_buff *packet)
{
	int zero = 0;
	struct locked *locked = bpf_map_lookup_elem(&locks, &zero);

	if (locked) {
		bpf_spin_lock(&locked->lock);
		locked->count++;
		bpf_spin_unlock(&locked->lock);
	}
	bpf_skb_store_bytes(packet, 0, "!", 1, 0);
	return packet->len;
}

char LICENSE[] SEC("license") = "GPL";
