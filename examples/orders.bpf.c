/* Adds up the orders that Python sends through a user ring buffer. It needs Linux 6.1.
 *
 *   bpfload check orders.bpf.c
 *
 * docs/reference/shared-memory.md has the Python.
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "GPL";

struct {
	__uint(type, BPF_MAP_TYPE_USER_RINGBUF);
	__uint(max_entries, 4096);
} orders SEC(".maps");

struct order {
	__u32 price, quantity;
} last;
__u64 total;

static long add(struct bpf_dynptr *sample, void *unused)
{
	if (!bpf_dynptr_read(&last, sizeof(last), sample, 0, 0))
		total += (__u64)last.price * last.quantity;
	return 0;
}

SEC("raw_tp")
int drain(void *ctx)
{
	return bpf_user_ringbuf_drain(&orders, add, NULL, 0);
}
