#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} ring SEC(".maps");

SEC("exec=/no/such/program;f=handle id depth")
int probe(void *ctx, int err, long id, int level)
{
	return err ? -err : id * level;
}

SEC("kprobe/wake_up_new_task")
int BPF_KPROBE(parent_of, struct task_struct *task)
{
	return BPF_CORE_READ(task, real_parent, tgid);
}

SEC("kprobe/wake_up_new_task")
int BPF_KPROBE(careless, struct task_struct *task)
{
	return task->tgid;
}

SEC("fentry/no_such_function")
int BPF_PROG(typed, int unused, struct task_struct *task)
{
	return task->tgid;
}

SEC("kretprobe/vfs_read")
int BPF_KRETPROBE(printer, long result)
{
	bpf_printk("%ld %s %x", result, "bytes", 255);
	bpf_printk("%d %d %d %u%%", 1, 2, 3, -1);
	return bpf_send_signal(result);
}

SEC("raw_tp")
int forgetful(void *ctx)
{
	return !bpf_ringbuf_reserve(&ring, 8, 0);
}

char LICENSE[] SEC("license") = "GPL";
