/* A small CO-RE program: counts the getpriority calls of one named command. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

struct task_struct {
	char comm[16];
} __attribute__((preserve_access_index));

long calls;

static __always_inline int count(void)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	__u64 name = 0;

	bpf_core_read(&name, sizeof(name), &task->comm);
	if (name == *(__u64 *)"ask_once")
		__sync_fetch_and_add(&calls, 1);
	return 1;
}

/* The benchmark adds as many of these as it wants. */
#define COUNTER(name) \
	SEC("tracepoint/syscalls/sys_enter_getpriority") int name(void *ctx) { return count(); }

char LICENSE[] SEC("license") = "GPL";
