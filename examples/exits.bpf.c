/* How does each thread of a command end, and after how long? It does the job of bcc's exitsnoop.
 *
 *   bpfload run exits.bpf.c -- make
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

/* CO-RE finds these members in the running kernel. */
struct task_struct {
	int exit_code;
	__u64 start_time;
} __attribute__((preserve_access_index));

struct exit_event {
	char command[16];
	int status, signal;
	__u64 age_ms;
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 1 << 18);
} events SEC(".maps");
struct exit_event *const keep_the_type = 0; /* in BTF, so that events are decoded */

SEC("tp_btf/sched_process_exit")
int BPF_PROG(on_exit, struct task_struct *task)
{
	struct exit_event event = {
		.status = task->exit_code >> 8,
		.signal = task->exit_code & 0x7f,
		.age_ms = (bpf_ktime_get_ns() - task->start_time) / 1000000,
	};

	bpf_get_current_comm(event.command, sizeof(event.command));
	bpf_ringbuf_output(&events, &event, sizeof(event), 0);
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
