#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "GPL";

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(key_size, 4);
	__uint(value_size, 4);
} channel SEC(".maps");

SEC("exec=/opt/app;odd=spin turn")
int odd(void *ctx, int err, int turn)
{
	bpf_perf_event_output(ctx, &channel, BPF_F_CURRENT_CPU, &turn, sizeof(turn));
	return turn & 1;
}
