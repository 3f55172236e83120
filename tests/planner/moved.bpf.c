/* Notes what a uprobe sees, read in each way that an object can. Attach with --attach. */
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

char LICENSE[] SEC("license") = "GPL";
struct hit { __u64 ip, sp, di, si, function, cookie; } hits[400];
__u64 count, seen;
struct pt_regs copy;

SEC("?uprobe") int note(struct pt_regs *ctx)
{
	__u64 slot = count++;

	if (slot >= 400)
		return 0;
	struct hit *hit = &hits[slot];

	hit->ip = ctx->ip;
	hit->sp = ctx->sp;
	hit->di = *(volatile __u32 *)&ctx->di;
	bpf_probe_read_kernel(&hit->si, 8, &ctx->si);
	hit->function = bpf_get_func_ip(ctx);
	hit->cookie = bpf_get_attach_cookie(ctx);
	return 0;
}

static __noinline int read_in_callee(struct pt_regs *ctx) { return seen = ctx->sp; }

SEC("?uprobe") int counts(struct pt_regs *ctx) { count++; return 0; }
SEC("?uprobe") int flags(struct pt_regs *ctx) { seen = ctx->flags; return 0; }
SEC("?uprobe") int callee(struct pt_regs *ctx) { return read_in_callee(ctx); }
SEC("?uprobe") int copies(struct pt_regs *ctx) { return bpf_probe_read_kernel(&copy, sizeof(copy), ctx); }
SEC("?uprobe") int walks(struct pt_regs *ctx) { return bpf_get_stack(ctx, &seen, 8, BPF_F_USER_STACK); }

SEC("?uprobe") int saved(struct pt_regs *ctx)
{
	seen = ((struct pt_regs *)bpf_task_pt_regs(bpf_get_current_task_btf()))->ip;
	return 0;
}

SEC("?uprobe") int full_stack(struct pt_regs *ctx)
{
	char all[496];

	bpf_get_current_comm(all, sizeof(all));
	seen = ctx->sp;
	return 0;
}
