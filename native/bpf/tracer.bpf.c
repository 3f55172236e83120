/*
 * The system call tracer's programs. scripts/build-tracer compiles this.
 *
 * Calls are seen either at two raw tracepoints, which every call of every process passes, or at
 * the kernel's functions for the chosen calls. bpfload/trace/hooks.py decides. Neither can hide an
 * event from other tracers. The loader puts the scope guard in front of each.
 */
#include "calls.h"

char LICENSE[] SEC("license") = "GPL";
const char source_digest[] SEC(".source") = SOURCE_DIGEST;

SEC("raw_tp/sys_enter")
int sys_enter(struct raw_context *ctx)
{
	return by_functions ? 0 : enter(bpf_get_current_task_btf(), ctx->args[1], FOR_SYS_ENTER);
}

SEC("raw_tp/sys_exit")
int sys_exit(struct raw_context *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();

	if (by_functions)
		return 0;
	/* This is cheaper than finding the thread. A return from a signal forgets its number. */
	if (sifts_exits) {
		u32 number = saved_number(task);

		if (!(rule_at(slot_of(number, in_32_bit_call(task)))->flags & SELECTED) &&
		    number != NO_CALL)
			return 0;
	}
	return leave(task, ctx->args[1], FOR_SYS_EXIT);
}

/* One function can serve several calls and ABIs, so these too go by the registers. */
SEC("fentry")
int function_enter(void *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();

	return by_functions ? enter(task, saved_number(task), FOR_FUNCTION) : 0;
}

SEC("fexit")
int function_exit(void *ctx)
{
	u64 ret = 0;

	bpf_get_func_ret(ctx, &ret);
	return by_functions ? leave(bpf_get_current_task_btf(), ret, FOR_FUNCTION) : 0;
}

/* A call that seccomp answers never reaches its function. */
SEC("fexit")
int seccomp_exit(void *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u64 verdict = 0;

	bpf_get_func_ret(ctx, &verdict);
	if (!by_functions || (u8)verdict != seccomp_refusal)
		return 0;
	return leave(task, saved_result(task), FOR_FUNCTION);
}

/* Write each held entry: its size, itself, and whether it stayed the same meanwhile. */
SEC("iter/task")
int held_entries(struct task_iteration *ctx)
{
	struct task_struct *task = ctx->task;
	volatile struct thread *thread = task ? bpf_task_storage_get(&threads, task, NULL, 0) : NULL;

	if (!thread)
		return 0;
	u64 since = thread->since;
	u32 size = thread->held_size;

	if (!size)
		return 0;
	bpf_seq_write(ctx->meta->seq, &size, sizeof(size));
	bpf_seq_write(ctx->meta->seq, (void *)&thread->held, clamp(size, HELD_MAX));
	u32 is_whole = thread->since == since && thread->held_size;

	bpf_seq_write(ctx->meta->seq, &is_whole, sizeof(is_whole));
	return 0;
}

/* The old memory is gone, so point what must be read again at its copy on the new stack. */
SEC("raw_tp/sched_process_exec")
int executed(struct raw_context *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, 0);
	struct linux_binprm *program = (void *)ctx->args[2];

	/* Where only the chosen calls' functions are hooked, nobody has seen the execve begin. */
	if (phase == AWAITING_EXECVE)
		phase = TRACING;
	if (!thread || thread->place != IN_CALL || !thread->retry)
		return 0;
	/* Step 0 is the path, and step 1 argv. For a script, the kernel has changed argv. */
	u64 path = clamp(rule_at(thread->slot)->steps[0].address.from, 1);
	u32 same_path = !BPF_CORE_READ(program, fdpath);
	u32 same_argv = BPF_CORE_READ(program, interp) == BPF_CORE_READ(program, filename) &&
			thread->compat == in_32_bit_call(task);

	thread->retry &= same_path | same_argv << 1;
	thread->values[path] = BPF_CORE_READ(program, exec);
	thread->values[path + 1] = BPF_CORE_READ(program, p) + (thread->compat ? 4 : 8);
	return 0;
}

static __always_inline int notify(struct header *record, u64 size)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = phase == TRACING ? traced_thread(task) : NULL;

	if (!thread)
		return 0;
	send_held(thread);
	record->thread = thread->identified_as;
	record->time = bpf_ktime_get_ns();
	return introduce(thread, task) || send(record, size) ? lose() : 0;
}

SEC("raw_tp/signal_deliver")
int signalled(struct raw_context *ctx)
{
	struct signal_record record = {{RECORD_SIGNAL, .number = ctx->args[0]}};

	/* The kernel ends threads with a SIGKILL of its own, whatever the cause. */
	if (FILTERED || record.header.number == SIGKILL)
		return 0;
	bpf_probe_read_kernel(&record.code, 24, (void *)ctx->args[1] + 8);
	return notify(&record.header, sizeof(record));
}

SEC("raw_tp/sched_process_exit")
int gone(void *ctx)
{
	struct header record = {RECORD_GONE, .number = bpf_get_current_task_btf()->exit_code};

	return notify(&record, sizeof(record));
}
