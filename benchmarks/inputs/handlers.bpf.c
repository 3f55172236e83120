// The handlers of handlers.py, as one would write them in C: narrow keys, a histogram in an array,
// text that is read once and straight into its event, and no count of what goes wrong.
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

#define ENTER SEC("tracepoint/syscalls/sys_enter_faccessat")
#define HASH(name, key_type) \
	struct { \
		__uint(type, BPF_MAP_TYPE_HASH); \
		__uint(max_entries, 16384); \
		__type(key, key_type); \
		__type(value, __u64); \
	} name SEC(".maps")

struct call { long header[2], dfd; const char *filename; long mode; };
struct text { char letters[256]; };
struct event { __u32 pid; int mode; char path[256]; } *unused;

HASH(by_number, int);
HASH(by_text, struct text);
HASH(started, __u32);
struct { __uint(type, BPF_MAP_TYPE_RINGBUF); __uint(max_entries, 8 << 20); } events SEC(".maps");
__u64 latency[64], total;
char LICENSE[] SEC("license") = "GPL";

static __always_inline void count(void *map, void *key)
{
	__u64 zero = 0, *row = bpf_map_lookup_elem(map, key);

	if (!row) {
		bpf_map_update_elem(map, key, &zero, BPF_NOEXIST);
		row = bpf_map_lookup_elem(map, key);
	}
	if (row)
		__sync_fetch_and_add(row, 1);
}

ENTER int nothing(void *ctx)
{
	return 1;
}

ENTER int count_number(struct call *call)
{
	int key = call->dfd;

	count(&by_number, &key);
	return 1;
}

ENTER int count_text(struct call *call)
{
	struct text key = {};

	if (bpf_probe_read_user_str(&key, sizeof key, call->filename) > 0)
		count(&by_text, &key);
	return 1;
}

ENTER int start(void *ctx)
{
	__u32 tid = bpf_get_current_pid_tgid();
	__u64 now = bpf_ktime_get_ns();

	bpf_map_update_elem(&started, &tid, &now, BPF_ANY);
	return 1;
}

SEC("tracepoint/syscalls/sys_exit_faccessat") int finish(void *ctx)
{
	__u32 tid = bpf_get_current_pid_tgid();
	__u64 *began = bpf_map_lookup_elem(&started, &tid), rest, bucket = 0;

	if (!began)
		return 1;
	rest = bpf_ktime_get_ns() - *began;
	bpf_map_delete_elem(&started, &tid);
	for (int half = 32; half; half /= 2)
		if (rest >> half) {
			rest >>= half;
			bucket += half;
		}
	__sync_fetch_and_add(&latency[bucket & 63], 1);
	return 1;
}

ENTER int event(struct call *call)
{
	struct event *event = bpf_ringbuf_reserve(&events, sizeof *event, 0);
	char *path;

	if (!event)
		return 1;
	path = event->path;
	if (bpf_probe_read_user_str(path, sizeof event->path, call->filename) < 0 ||
	    path[0] != '/' || path[1] != 'u' || path[2] != 's' || path[3] != 'r' || path[4] != '/') {
		bpf_ringbuf_discard(event, 0);
		return 1;
	}
	event->pid = bpf_get_current_pid_tgid() >> 32;
	event->mode = call->mode;
	bpf_ringbuf_submit(event, 0);
	return 1;
}

ENTER int checksum(struct call *call)
{
	__u32 digest = 2166136261;
	int mode = call->mode;

	for (int place = 0; place < 4; place++)
		digest = (digest ^ (mode >> 8 * place & 255)) * 16777619;
	__sync_fetch_and_add(&total, digest % 1000 + (int)call->dfd * 3);
	return 1;
}

ENTER int weigh(struct call *call)
{
	int mode = call->mode, weight = 0;

	for (int bit = 0; bit < 16; bit++)
		if (mode >> bit & 1)
			weight += bit;
	__sync_fetch_and_add(&total, weight);
	return 1;
}
