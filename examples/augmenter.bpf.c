/*
 * An augmenter for one system call: it shows the data of the first write that io_submit starts.
 *
 *     bpfload trace --augmenter examples/augmenter.bpf.c -e io_submit -- COMMAND
 *
 * That data is three pointers away from the argument, further than the built-in tracer goes.
 */
typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef unsigned int __u32, __be32, __wsum;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;

#include <bpf/bpf_helpers.h>

#define BPF_MAP_TYPE_PERF_EVENT_ARRAY 4
#define BPF_F_CURRENT_CPU 0xffffffffULL
#define IOCB_CMD_PWRITE 1

/* The context of raw_syscalls:sys_enter. */
struct enter {
	__u64 common;
	long number;
	unsigned long args[6];
};

/* The start of struct iocb. */
struct request {
	__u64 data;
	__u32 key, flags;
	__u16 opcode, priority;
	__u32 fd;
	__u64 buffer, size;
};

/* perf's payload: the context, then an entry for each pointer argument in turn. */
struct payload {
	struct enter enter;
	__u32 size;
	int error;
	char value[64];
};

struct {
	__uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);
	__uint(key_size, sizeof(int));
	__uint(value_size, sizeof(int));
} __augmented_syscalls__ SEC(".maps");

/* The ! means "never attach this; reach it by a tail call". bpfload supplies the dispatcher. */
SEC("!syscalls:sys_enter_io_submit")
int show_first_write(struct enter *ctx)
{
	struct payload payload = {};
	struct request request;
	void *first;

	bpf_probe_read_kernel(&payload.enter, sizeof(payload.enter), ctx);
	if (bpf_probe_read_user(&first, sizeof(first), (void *)payload.enter.args[2]) ||
	    bpf_probe_read_user(&request, sizeof(request), first) ||
	    request.opcode != IOCB_CMD_PWRITE)
		return 1; /* the call is shown as usual */
	__u64 size = request.size < sizeof(payload.value) ? request.size : sizeof(payload.value);

	payload.error = bpf_probe_read_user(payload.value, size, (void *)request.buffer);
	payload.size = payload.error ? 0 : size;
	return bpf_perf_event_output(ctx, &__augmented_syscalls__, BPF_F_CURRENT_CPU, &payload,
				     sizeof(payload));
}

char LICENSE[] SEC("license") = "GPL";
