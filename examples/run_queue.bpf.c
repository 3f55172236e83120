/* How long do runnable threads wait for a CPU? It does the job of bcc's runqlat.
 *
 *   bpfload run run_queue.bpf.c -a --duration 10
 *
 * The scheduler's hooks run in other tasks than the one that waits, so the scope guard cannot
 * choose it. For one process, keep -a and add --set process=PID.
 */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#define TASK_RUNNING 0
#define SLOTS 32

/* CO-RE finds these members in the running kernel, 5.14 or later. */
struct task_struct {
	unsigned int __state;
	int pid, tgid;
} __attribute__((preserve_access_index));

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 1 << 14);
	__type(key, int);
	__type(value, __u64);
} waiting_since SEC(".maps");

const volatile int process;
__u64 log2_microseconds[SLOTS];

static int starts_waiting(struct task_struct *task)
{
	__u64 now = bpf_ktime_get_ns();
	int thread = task->pid;

	if (thread && (!process || task->tgid == process)) /* 0 is the idle task */
		bpf_map_update_elem(&waiting_since, &thread, &now, BPF_ANY);
	return 0;
}

SEC("tp_btf/sched_wakeup")
int BPF_PROG(woken, struct task_struct *task)
{
	return starts_waiting(task);
}

SEC("tp_btf/sched_wakeup_new")
int BPF_PROG(born, struct task_struct *task)
{
	return starts_waiting(task);
}

SEC("tp_btf/sched_switch")
int BPF_PROG(switched, _Bool preempted, struct task_struct *leaving, struct task_struct *coming)
{
	int thread = coming->pid, slot = 0;
	__u64 *since, waited;

	if (preempted || leaving->__state == TASK_RUNNING)
		starts_waiting(leaving);
	since = bpf_map_lookup_elem(&waiting_since, &thread);
	if (!since)
		return 0;
	waited = (bpf_ktime_get_ns() - *since) / 1000;
	bpf_map_delete_elem(&waiting_since, &thread);
	while (slot < SLOTS - 1 && waited >> (slot + 1))
		slot++;
	__sync_fetch_and_add(&log2_microseconds[slot], 1);
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
