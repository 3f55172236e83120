/* A program in bcc's dialect, as it would stand in a BPF(text=...) string.
 *
 *   bpfload run --bcc mkdirs.bcc.c -- make install
 */
struct made {
	u32 mode;
	char path[64];
};

BPF_PERF_OUTPUT(events);
BPF_HASH(by_mode, u32);

static int report(void *ctx, const char *path, u32 mode)
{
	struct made made = { .mode = mode };

	bpf_probe_read_user_str(made.path, sizeof(made.path), path);
	events.perf_submit(ctx, &made, sizeof(made));
	by_mode.increment(mode);
	return 1; /* 0 would hide the event from other tracers */
}

TRACEPOINT_PROBE(syscalls, sys_enter_mkdirat)
{
	return report(args, args->pathname, args->mode);
}

#ifdef __x86_64__ /* arm64 has only mkdirat */
TRACEPOINT_PROBE(syscalls, sys_enter_mkdir)
{
	return report(args, args->pathname, args->mode);
}
#endif
