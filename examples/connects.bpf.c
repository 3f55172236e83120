/* Which IPv4 addresses does a command connect to?
 *
 *   bpfload run connects.bpf.c -- ./installer
 */
#include <linux/bpf.h>
#include <linux/in.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_endian.h>

#define AF_INET 2

struct syscall_enter { long header[2], args[6]; };

struct peer {
	__u8 address[4];
	__u32 port;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4096);
	__type(key, struct peer);
	__type(value, long);
} attempts SEC(".maps");

SEC("syscalls:sys_enter_connect")
int on_connect(struct syscall_enter *ctx)
{
	struct sockaddr_in to;
	struct peer peer;
	long zero = 0, *count;

	if (bpf_probe_read_user(&to, sizeof(to), (void *)ctx->args[1]) || to.sin_family != AF_INET)
		return 1;
	__builtin_memcpy(peer.address, &to.sin_addr, sizeof(peer.address));
	peer.port = bpf_ntohs(to.sin_port);
	bpf_map_update_elem(&attempts, &peer, &zero, BPF_NOEXIST);
	count = bpf_map_lookup_elem(&attempts, &peer);
	if (count)
		__sync_fetch_and_add(count, 1);
	return 1;
}

char LICENSE[] SEC("license") = "GPL";
