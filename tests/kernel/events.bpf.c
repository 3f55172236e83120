#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

struct numbered { long number; int negative; char text[88]; } __attribute__((packed));
struct numbered *unused;
long dropped;

#ifdef PERF
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(key, int); __type(value, int); } events SEC(".maps");
#define SEND(ctx, event) bpf_perf_event_output(ctx, &events, BPF_F_CURRENT_CPU, event, sizeof(*event))
#else
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 1 << 20); } events SEC(".maps");
#define SEND(ctx, event) bpf_ringbuf_output(&events, event, sizeof(*event), 0)
#endif

static __always_inline int send(void *ctx, long number)
{
	struct numbered event = {number, -number, "text\0stale"};

	if (SEND(ctx, &event))
		__sync_fetch_and_add(&dropped, 1);
	return 0;
}

long sent;
SEC("tp/syscalls/sys_enter_getppid") int on_call(void *ctx) { return send(ctx, sent++); }
SEC("raw_tp") int by_hand(__u64 *args) { return send(args, args[0]); }

char LICENSE[] SEC("license") = "GPL";
