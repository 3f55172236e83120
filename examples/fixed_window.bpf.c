/* A TCP congestion control whose window never changes. A socket picks it by its name.
 *
 *   bpfload run fixed_window.bpf.c --set window=7
 */
#include <linux/types.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";

/* Members are found by name, so only those in use need declaring. */
struct tcp_sock {
	__u32 snd_cwnd;
} __attribute__((preserve_access_index));

struct tcp_congestion_ops {
	char name[16];
	void (*cong_avoid)(struct tcp_sock *socket, __u32 ack, __u32 acked);
	__u32 (*ssthresh)(struct tcp_sock *socket);
	__u32 (*undo_cwnd)(struct tcp_sock *socket);
};

const volatile __u32 window = 32; /* in segments */
__u64 acknowledged;

SEC("struct_ops")
void BPF_PROG(on_ack, struct tcp_sock *socket, __u32 ack, __u32 acked)
{
	__sync_fetch_and_add(&acknowledged, acked);
	socket->snd_cwnd = window;
}

SEC("struct_ops")
__u32 BPF_PROG(on_loss, struct tcp_sock *socket)
{
	return window;
}

SEC(".struct_ops.link")
struct tcp_congestion_ops fixed = {
	.name = "fixed_window",
	.cong_avoid = (void *)on_ack,
	.ssthresh = (void *)on_loss,
	.undo_cwnd = (void *)on_loss,
};
