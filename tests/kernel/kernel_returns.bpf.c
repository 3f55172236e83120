/* Return programs as people write them for a kretprobe. */
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(key_size, 4);
	__uint(value_size, 4);
} results SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_STACK_TRACE);
	__uint(max_entries, 64);
	__uint(key_size, 4);
	__uint(value_size, 8 * 16);
} stacks SEC(".maps");

enum { PLAIN, SYSCALL, MULTI, DEFINED, CORE, CALLEE, PARENT, WAYS };
long sevens[WAYS];

static __always_inline int count(int way, long result)
{
	if (result == 7)
		__sync_fetch_and_add(&sevens[way], 1);
	return 1;
}

static __noinline int send(int way, struct pt_regs *regs)
{
	long result = (int)PT_REGS_RC(regs);

	if (result == 7)
		bpf_perf_event_output(regs, &results, BPF_F_CURRENT_CPU, &result, sizeof(result));
	return count(way, result);
}

SEC("kretprobe/vfs_read") int BPF_KRETPROBE(plain, long result) { return count(PLAIN, result); }
SEC("kretsyscall/read") int BPF_KRETPROBE(call, long result) { return count(SYSCALL, result); }
SEC("kretprobe.multi/vfs_rea[d]") int BPF_KRETPROBE(multi, long r) { return count(MULTI, r); }
SEC("done=vfs_read%return $retval") int defined(void *c, int e, long r) { return count(DEFINED, r); }
SEC("kretprobe/ksys_read") int core(struct pt_regs *c) { return count(CORE, PT_REGS_RC_CORE(c)); }
SEC("kretprobe/ksys_read") int callee(struct pt_regs *ctx) { return send(CALLEE, ctx); }
/* BTF has this function under another of its names. */
SEC("kretsyscall/getppid") int BPF_KRETPROBE(parent, long pid) { return sevens[PARENT] = pid; }

u64 function, kernel_stack[8], inner_stack[8], user_stack[1], task_page;
long stack_id;

static __noinline int walk(void *ctx)
{
	u64 frames[8];
	long size = bpf_get_stack(ctx, frames, sizeof(frames), 1);

	__builtin_memcpy(inner_stack, frames, sizeof(frames));
	return size;
}

SEC("kretprobe/vfs_write") int stacked(struct pt_regs *ctx)
{
	function = bpf_get_func_ip(ctx);
	bpf_get_stack(ctx, kernel_stack, sizeof(kernel_stack), 0);
	bpf_get_stack(ctx, user_stack, sizeof(user_stack), BPF_F_USER_STACK);
	stack_id = bpf_get_stackid(ctx, &stacks, 0);
	return walk(ctx) < 0;
}

/* The verifier would refuse to shift what it knows to be a pointer. */
long forks;
SEC("kretprobe/copy_process") int BPF_KRETPROBE(pointer, struct task_struct *task)
{
	task_page = (u64)task >> 12;
	if (BPF_CORE_READ(task, tgid) == bpf_get_current_pid_tgid() >> 32)
		forks++;
	return 0;
}
