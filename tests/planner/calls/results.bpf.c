/* Logs what return probes see. Attach each program with --attach. */
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "GPL";
int results[400], count, entries;
unsigned long entered_sp, returns_to, function, seen_sp, seen_ip, seen_function;

static __always_inline int note(struct pt_regs *ctx)
{
	unsigned slot = count++;

	if (slot < 400)
		results[slot] = PT_REGS_RC(ctx);
	return 0;
}

SEC("?uretprobe") int single(struct pt_regs *ctx) { return note(ctx); }
SEC("?uretprobe.multi") int multi(struct pt_regs *ctx) { return note(ctx); }
SEC("?uprobe") int enter(void *ctx) { entries++; return 0; }

SEC("?uprobe") int before(struct pt_regs *ctx)
{
	function = PT_REGS_IP(ctx);
	entered_sp = PT_REGS_SP(ctx);
#ifdef __TARGET_ARCH_x86
	bpf_probe_read_user(&returns_to, 8, (void *)entered_sp);
	entered_sp += 8;
#else
	returns_to = PT_REGS_RET(ctx);
#endif
	return 0;
}

SEC("?uretprobe") int where(struct pt_regs *ctx)
{
	bpf_probe_read_kernel(&seen_sp, 8, &PT_REGS_SP(ctx));
	seen_ip = PT_REGS_IP(ctx);
	return 0;
}

SEC("?uretprobe") int whose(struct pt_regs *ctx)
{
	seen_function = bpf_get_func_ip(ctx);
	return 0;
}
