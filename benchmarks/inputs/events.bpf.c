/* Sends one numbered event each time it runs. */
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

struct event { __u64 number; __u32 pid, cpu; __u64 extra; };
struct event *unused;
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 24); } events SEC(".maps");
__u64 sent, dropped;

SEC("tc") int send(void *ctx)
{
	struct event event = {sent++};

	if (bpf_ringbuf_output(&events, &event, sizeof(event), 0))
		dropped++;
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
