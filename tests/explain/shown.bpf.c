#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 7);
	__type(key, int);
	__type(value, long);
} sums SEC(".maps");
const volatile int verbose;

static __attribute__((noinline)) int add(int key, long amount)
{
	long *sum = bpf_map_lookup_elem(&sums, &key);

	if (verbose)
		bpf_printk("adding \"%ld\"", amount);
	if (sum)
		*sum += amount;
	return !sum;
}

SEC("kprobe")
int on_sale(void *ctx, int err, long price)
{
	struct task_struct *task = (void *)bpf_get_current_task();

	return add(BPF_CORE_READ(task, tgid), price);
}

char LICENSE[] SEC("license") = "GPL";
