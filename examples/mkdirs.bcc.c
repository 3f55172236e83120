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

TRACEPOINT_PROBE(syscalls, sys_enter_mkdirat)
{
	struct made made = { .mode = args->mode };

	bpf_probe_read_user_str(made.path, sizeof(made.path), args->pathname);
	events.perf_submit(args, &made, sizeof(made));
	by_mode.increment(made.mode);
	return 1;
}
