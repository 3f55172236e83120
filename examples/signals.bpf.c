/* Who sends which signal to whom?
 *
 *   bpfload run signals.bpf.c --events events='struct kill' -a
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>

struct syscall_enter { long header[2], args[6]; };

struct kill {
	char sender[16];
	int target;
	int signal;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(key_size, 4);
	__uint(value_size, 4);
} events SEC(".maps");
struct kill *const keep_the_type = 0; /* in BTF, so that events are decoded */

SEC("syscalls:sys_enter_kill")
int on_kill(struct syscall_enter *ctx)
{
	struct kill kill = { .target = ctx->args[0], .signal = ctx->args[1] };

	bpf_get_current_comm(kill.sender, sizeof(kill.sender));
	bpf_perf_event_output(ctx, &events, BPF_F_CURRENT_CPU, &kill, sizeof(kill));
	return 1;
}

char LICENSE[] SEC("license") = "GPL";
