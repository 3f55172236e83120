/* Notes what each helper returns, in its ordinary use and at its edges. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define MAP(name, kind, entries, ...) \
	struct { __uint(type, BPF_MAP_TYPE_##kind); __uint(max_entries, entries); __VA_ARGS__; } \
	name SEC(".maps")

MAP(small, HASH, 2, __type(key, int); __type(value, long));
MAP(array, ARRAY, 2, __type(key, int); __type(value, long));
MAP(queue, QUEUE, 2, __type(value, long));
MAP(stack, STACK, 2, __type(value, long));
MAP(ring, RINGBUF, 4096);

int chain(void *ctx);
MAP(next, PROG_ARRAY, 2, __uint(key_size, 4); __array(values, int(void *))) = { .values = { chain } };

long results[64], noted, links;
#define INT(n) (&(int){n})
#define LONG(n) (&(long){n})

static __attribute__((noinline)) void note(long result)
{
	results[noted++ & 63] = result;
}

SEC("raw_tp")
int maps(long *ctx)
{
	long taken = -1;

	note(bpf_map_update_elem(&small, INT(1), LONG(10), BPF_EXIST));
	note(bpf_map_update_elem(&small, INT(1), LONG(ctx[0]), BPF_NOEXIST));
	note(bpf_map_update_elem(&small, INT(1), LONG(11), BPF_NOEXIST));
	note(bpf_map_update_elem(&small, INT(2), LONG(12), BPF_ANY));
	note(bpf_map_update_elem(&small, INT(3), LONG(13), BPF_ANY));
	note(bpf_map_delete_elem(&small, INT(3)));
	note(bpf_map_delete_elem(&small, INT(2)));
	note(bpf_map_update_elem(&array, INT(2), LONG(1), BPF_ANY));
	note(bpf_map_update_elem(&array, INT(1), LONG(1), BPF_NOEXIST));
	note(bpf_map_delete_elem(&array, INT(1)));
	note(bpf_map_pop_elem(&queue, &taken));
	note(taken);
	for (int i = 1; i <= 3; i++) {
		note(bpf_map_push_elem(&queue, LONG(i), BPF_EXIST));
		note(bpf_map_push_elem(&stack, LONG(i), BPF_ANY));
	}
	note(bpf_map_pop_elem(&queue, &taken) ?: taken);
	note(bpf_map_peek_elem(&stack, &taken) ?: taken);
	note(bpf_ringbuf_output(&ring, &taken, sizeof(taken), 0));
	return !bpf_map_lookup_elem(&array, INT(2));
}

SEC("raw_tp")
int strings(void *ctx)
{
	char hello[] = "hello";
	long word = -1;

	note(bpf_probe_read_kernel_str(&word, 4, hello));
	note(word);
	note(bpf_probe_read_kernel_str(&word, 8, hello));
	note(word);
	note(bpf_probe_read_kernel(&word, 4, 0) < 0);
	note(word);
	note(bpf_strncmp(hello, sizeof(hello), "help") < 0);
	return bpf_strncmp(hello, 3, "help");
}

static int add(__u32 index, long *sum)
{
	*sum += index * index;
	return index == 7;
}

SEC("raw_tp")
int callbacks(long *ctx)
{
	long sum = 0;

	note(bpf_loop(ctx[0], add, &sum, 0));
	note(bpf_loop(100, add, &sum, 0));
	note(bpf_loop(0, add, &sum, 0));
	return sum;
}

SEC("raw_tp")
int chain(void *ctx)
{
	links++;
	bpf_tail_call(ctx, &next, 1);
	bpf_tail_call(ctx, &next, 0);
	return links;
}

char LICENSE[] SEC("license") = "GPL";
