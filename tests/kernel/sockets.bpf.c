/* A program for each hook on sockets and packets. Each changes the traffic in a way that shows. */
#include "vmlinux.h"
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";
long hits, parsed;

#define SOCKETS(name, kind) \
    struct { \
        __uint(type, BPF_MAP_TYPE_##kind); \
        __uint(max_entries, 2); \
        __type(key, __u32); \
        __type(value, __u64); \
    } name SEC(".maps")

SOCKETS(watched, SOCKMAP);
SOCKETS(others, SOCKMAP);
SOCKETS(group, REUSEPORT_SOCKARRAY);

SEC("?sk_skb/stream_parser") int parse(struct __sk_buff *skb) { parsed++; return skb->len; }

/* What a watched socket receives goes back out of it. */
SEC("?sk_skb/stream_verdict") int echo(struct __sk_buff *skb)
{
    return bpf_sk_redirect_map(skb, &watched, 0, 0);
}

SEC("?sk_skb") int echo_bare(struct __sk_buff *skb)
{
    return bpf_sk_redirect_map(skb, &watched, 0, 0);
}

SEC("?sk_msg") int refuse_long(struct sk_msg_md *msg) { return msg->size > 4 ? SK_DROP : SK_PASS; }

/* Every port leads to one socket. */
SEC("?sk_lookup") int steer(struct bpf_sk_lookup *ctx)
{
    __u32 key = 0;
    struct bpf_sock *chosen = bpf_map_lookup_elem(&others, &key);
    if (chosen) {
        bpf_sk_assign(ctx, chosen, 0);
        bpf_sk_release(chosen);
    }
    return SK_PASS;
}

SEC("?sk_reuseport") int choose(struct sk_reuseport_md *ctx)
{
    __u32 key = 0;
    bpf_sk_select_reuseport(ctx, &group, &key, 0);
    return SK_PASS;
}

SEC("?flow_dissector") int dissect(struct __sk_buff *skb)
{
    if (skb->flow_keys->n_proto == bpf_htons(0x0800))
        hits++;
    return BPF_FLOW_DISSECTOR_CONTINUE;
}

/* It needs each packet's hash, which the flow dissector makes. */
SEC("?tc") int rehash(struct __sk_buff *skb)
{
    bpf_set_hash_invalid(skb);
    bpf_get_hash_recalc(skb);
    return 0;
}

SEC("?lsm_cgroup/socket_bind") int forbid(void *ctx) { return 0; }
