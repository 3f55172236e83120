/* A seed: each kind of map, variable, extern and relocation, for the miniature kernel. */
#include <linux/bpf.h>
#include <stdbool.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

#define KERNEL_TYPE __attribute__((preserve_access_index))

struct task_struct {
	int pid;
	int nice : 6;
	char comm[16];
	struct task_struct *real_parent;
	long absent;
} KERNEL_TYPE;

enum pid_type { PIDTYPE_PID, PIDTYPE_TGID };

struct event {
	union {
		short halves[2][2];
		double real;
	};
	enum pid_type type : 3;
	bool flag;
	unsigned char bytes[3];
	char text[8];
};

struct inner {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 4);
	__type(key, int);
	__type(value, long);
} counts SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 2);
	__type(key, int);
	__array(values, struct inner);
} outer SEC(".maps") = { .values = { &counts } };

int called(void *ctx);

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, 512);
	__type(key, int);
	__array(values, int(void *));
} jumps SEC(".maps") = { .values = { [1] = called } };

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} events SEC(".maps");

const volatile struct event setting = { .type = PIDTYPE_TGID, .text = "text" };
const volatile int number = 3;
const volatile enum pid_type choice;
struct event table[2];
static long hidden = 5;

extern unsigned int CONFIG_HZ __kconfig;
extern char CONFIG_LSM[8] __kconfig __weak;
extern bool CONFIG_KPROBES __kconfig;
extern const void jiffies __ksym;
extern void audit(long value) __ksym;

static long each(__u32 index, void *context)
{
	return hidden++;
}

__noinline int twice(int value)
{
	return 2 * value + number + choice;
}

SEC("tp/sched/sched_switch")
int relocated(void *ctx)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct event *event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);

	if (!event)
		return bpf_core_type_size(struct task_struct);
	event->flag = BPF_CORE_READ(task, real_parent, pid) + task->comm[2];
	event->type = BPF_CORE_READ_BITFIELD_PROBED(task, nice);
	if (bpf_core_field_exists(task->absent))
		event->bytes[0] = task->absent + bpf_core_enum_value(enum pid_type, PIDTYPE_TGID);
	bpf_ringbuf_submit(event, 0);
	bpf_tail_call(ctx, &jumps, 1);
	return twice(setting.flag);
}

SEC("!syscalls:sys_enter_openat")
int called(void *ctx)
{
	int key = 0;

	bpf_loop(3, each, 0, 0);
	return bpf_map_lookup_elem(&outer, &key) != 0;
}

SEC("fentry/vfs_read")
int externs(void *ctx)
{
	audit((long)&jiffies);
	return CONFIG_HZ + CONFIG_LSM[1] + CONFIG_KPROBES + table[1].flag;
}

char LICENSE[] SEC("license") = "GPL";
