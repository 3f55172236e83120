#include "mini.h"

#ifdef __aarch64__
#define SYSCALL(name) __arm64_sys_##name
#else
#define SYSCALL(name) __x64_sys_##name
#endif

/* As in Linux, a typedef gives each tracepoint's arguments. */
typedef void (*btf_trace_sys_enter)(void *, struct pt_regs *, long);
typedef void (*btf_trace_sys_exit)(void *, struct pt_regs *, long);
typedef void (*btf_trace_sched_process_fork)(void *, struct task_struct *, struct task_struct *);

volatile unsigned long jiffies;
struct task_struct init_task = { .comm = "swapper" };

noinline void audit(long value)
{
	jiffies += value;
}

static noinline void cleanup(struct task_struct *task, enum pid_type type)
{
	task->pid = type;
}

noinline void do_exit(long code)
{
	cleanup(&init_task, PIDTYPE_PID);
	audit(code);
}

noinline long SYSCALL(getppid)(const struct pt_regs *regs)
{
	return init_task.real_parent->tgid;
}
