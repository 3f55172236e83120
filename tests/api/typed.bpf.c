#include <linux/bpf.h>
#include <stdbool.h>
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "GPL";

enum color { RED, GREEN };
typedef struct { __u32 pid; char comm[8]; } owner_t;
struct event {
    long bytes, from;
    unsigned char digest[4];
    owner_t owners[2];
    union { enum color color; int number; };
    struct { short x, y; } at;
    unsigned urgent : 1;
    bool list;
    double ratio;
    void *address;
} *unused;
struct session { int items; } session;

#define MAP(name, kind, entries, ...) \
    struct { \
        __uint(type, BPF_MAP_TYPE_##kind); \
        __uint(max_entries, entries); \
        __VA_ARGS__; \
    } name SEC(".maps")

MAP(totals, HASH, 8, __type(key, owner_t); __type(value, struct event));
MAP(per_cpu, PERCPU_ARRAY, 1, __type(key, int); __type(value, long));
MAP(untyped, HASH, 8, __uint(key_size, 4); __uint(value_size, 3));
MAP(waiting, QUEUE, 8, __type(value, owner_t));
MAP(seen, BLOOM_FILTER, 8, __type(value, long));
MAP(outer, ARRAY_OF_MAPS, 1, __type(key, int); __array(values, typeof(totals)));
MAP(jumps, PROG_ARRAY, 1, __type(key, int); __type(value, int));
MAP(events, RINGBUF, 4096);
MAP(notes, RINGBUF, 4096);

const volatile long size = 1;
enum color color;

SEC("raw_tp") int send(void *ctx)
{
    struct event event = {.bytes = size, .from = 2, .owners = {{7, "seven"}}, .color = color};
    bpf_ringbuf_output(&events, &event, sizeof(event), 0);
    return bpf_ringbuf_output(&notes, &event.owners[0], sizeof(owner_t), 0);
}
