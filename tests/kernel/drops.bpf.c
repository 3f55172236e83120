/* Each program sends events in its own way, and adds its failures to `failed`, ring by ring. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

#define RING __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 4096)

struct event { long number, padding[7]; } *unused_event;
struct ring { RING; } first SEC(".maps"), second SEC(".maps");
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 3);
	__type(key, int);
	__array(values, struct ring);
} rings SEC(".maps") = {.values = {&first, &second}};

int called(void *ctx);
struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 1);
	__type(key, int);
	__array(values, int(void *));
} jumps SEC(".maps") = {.values = {&called}};

long failed[3];
int which;

static __always_inline int reserve(void *ring, int number)
{
	struct event *event = bpf_ringbuf_reserve(ring, sizeof(*event), 0);

	if (!event)
		return __sync_fetch_and_add(&failed[number], 1), 0;
	event->number = number;
	bpf_ringbuf_submit(event, 0);
	return 0;
}

static __always_inline int output(void *ring, int number)
{
	struct event event = {number};

	if (bpf_ringbuf_output(ring, &event, sizeof(event), 0))
		__sync_fetch_and_add(&failed[number], 1);
	return 0;
}

static __noinline int through(void *ring, int number) { return reserve(ring, number); }
__noinline int global(void) { return output(&second, 1); }

SEC("raw_tp") int reserves(void *ctx) { return reserve(&first, 0); }
SEC("raw_tp") int outputs(void *ctx) { return output(&second, 1); }
SEC("raw_tp") int calls(void *ctx) { return global() + through(&first, 0) + through(&second, 1); }
SEC("raw_tp") int called(void *ctx) { return reserve(&second, 1); }
SEC("raw_tp") int jumps_away(void *ctx) { return bpf_tail_call(ctx, &jumps, 0), 0; }

SEC("raw_tp") int by_dynptr(void *ctx)
{
	struct bpf_dynptr record;

	if (bpf_ringbuf_reserve_dynptr(&first, sizeof(struct event), 0, &record))
		__sync_fetch_and_add(&failed[0], 1);
	bpf_ringbuf_submit_dynptr(&record, 0);
	return 0;
}

SEC("raw_tp") int looks_up(void *ctx)
{
	int key = which++;
	void *ring = bpf_map_lookup_elem(&rings, &key);

	if (which > 2)
		which = 0;
	if (!ring)
		return 0;
	return key == 0 ? reserve(ring, 0) : key == 1 ? output(ring, 1) : reserve(ring, 2);
}

char LICENSE[] SEC("license") = "GPL";
