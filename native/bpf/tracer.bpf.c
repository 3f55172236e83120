/*
 * The system call tracer's dispatchers. scripts/build-tracer compiles this.
 *
 * They run on raw tracepoints, which cannot hide an event from other tracers. The loader puts
 * the scope guard in front of each.
 */
#include "augmenters.h"

#define FILTERED (only_failures || min_duration)

char LICENSE[] SEC("license") = "GPL";
const char source_digest[] SEC(".source") = SOURCE_DIGEST;

static __always_inline int lose(void)
{
	__sync_fetch_and_add(&lost, 1);
	return 0;
}

/* The reader polls, since waking it for each record would cost more than all the rest. */
static __always_inline long send(void *record, u64 size)
{
	((struct header *)record)->lost = lost;
	return bpf_ringbuf_output(&records, record, size, NO_WAKEUP);
}

struct id_search {
	struct pid *pid;
	u32 found;
};

static long try_level(u32 level, struct id_search *search)
{
	struct pid *pid = search->pid;
	struct upid *upid = (void *)&pid->numbers + level * bpf_core_type_size(struct upid);

	if (BPF_CORE_READ(upid, ns, ns.inum) != pid_namespace)
		return 0;
	search->found = BPF_CORE_READ(upid, nr);
	return 1;
}

/* The task's id in the tracer's namespace, or 0 if it has none there. */
static __always_inline u32 local_id(struct task_struct *task)
{
	struct pid *pid = BPF_CORE_READ(task, thread_pid);
	struct id_search search = {pid};

	bpf_loop(clamp(BPF_CORE_READ(pid, level), MAX_PID_NS_LEVEL) + 1, try_level, &search, 0);
	return search.found;
}

static __always_inline u32 role(u32 id)
{
	u32 *found = bpf_map_lookup_elem(&listed, &id);

	return found ? *found : 0;
}

/* Global, so that the verifier goes through it only once. */
__noinline int identify(void)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, 0);

	if (!thread)
		return 0;
	thread->tid = local_id(task);
	thread->pid = local_id(BPF_CORE_READ(task, group_leader));
	if (!thread->identified_as)
		thread->ignored = !thread->tid || task->flags & PF_KTHREAD ||
				  role(thread->pid) & IGNORED_PROCESS ||
				  (only_listed_threads && !(role(thread->tid) & CHOSEN_THREAD));
	thread->identified_as = task->pid;
	return 0;
}

/* The state of the current thread, or NULL if it is not traced. */
static __always_inline struct thread *traced_thread(struct task_struct *task)
{
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, CREATE_STORAGE);

	if (!thread) {
		lose();
		return NULL;
	}
	/* A thread that calls execve takes over its leader's id. */
	if (thread->identified_as != task->pid)
		identify();
	return thread->ignored ? NULL : thread;
}

/* See that the reader knows the thread's ids and name. Fails if the ring is full. */
static __always_inline long introduce(struct thread *thread, struct task_struct *task)
{
	u64 *comm = (u64 *)task->comm, first = comm[0], second = comm[1];

	if (thread->introduced_as == thread->identified_as && thread->comm[0] == first &&
	    thread->comm[1] == second)
		return 0;
	struct thread_record record = {{RECORD_THREAD, .thread = thread->identified_as},
				       thread->pid, thread->tid, thread->introduced_as};

	((u64 *)record.comm)[0] = first;
	((u64 *)record.comm)[1] = second;
	if (send(&record, sizeof(record)))
		return -1;
	thread->introduced_as = thread->identified_as;
	thread->comm[0] = first;
	thread->comm[1] = second;
	return 0;
}

static __always_inline u32 in_32_bit_call(struct task_struct *task)
{
	if (on_arm64)
		return !!(task->thread_info.flags & ARM64_TIF_32BIT);
	return !!(task->thread_info.status & X86_TS_COMPAT);
}

static __always_inline u32 slot_of(u32 number, u32 compat)
{
	return compat * ABI_SLOTS + (number < ABI_SLOTS ? number : ABI_SLOTS - 1);
}

static __always_inline void read_arguments(u64 *args, struct task_struct *task, u32 compat)
{
	struct pt_regs___arm64 *arm64 = (void *)bpf_task_pt_regs(task);
	struct pt_regs___x86 *x86 = (void *)arm64;

	/* The barriers stop the compiler from merging the loads into one with a variable offset. */
	if (on_arm64) {
		args[0] = arm64->orig_x0, args[1] = arm64->regs[1], args[2] = arm64->regs[2];
		args[3] = arm64->regs[3], args[4] = arm64->regs[4], args[5] = arm64->regs[5];
		asm volatile("/* arm64 */" ::: "memory");
	} else if (compat) {
		args[0] = (u32)x86->bx, args[1] = (u32)x86->cx, args[2] = (u32)x86->dx;
		args[3] = (u32)x86->si, args[4] = (u32)x86->di, args[5] = (u32)x86->bp;
		asm volatile("/* i386 */" ::: "memory");
	} else {
		args[0] = x86->di, args[1] = x86->si, args[2] = x86->dx;
		args[3] = x86->r10, args[4] = x86->r8, args[5] = x86->r9;
		asm volatile("/* x86-64 */" ::: "memory");
	}
}

__noinline int variant_of(u32 slot, u32 selector)
{
	struct rule *rule = rule_at(slot);

	for (u32 index = 0; index < MAX_VARIANTS && index < rule->variants; index++)
		if (rule_at(rule->first_variant + index)->match == (selector & rule->mask))
			return rule->first_variant + index;
	return slot;
}

/* Start the record of an entry, and note in the thread what its exit will need. */
static __always_inline void begin(struct draft *draft, struct thread *thread,
				  struct task_struct *task, u32 number, u64 now)
{
	struct rule *rule = rule_at(thread->base_slot);
	u32 slot = thread->base_slot;

	read_arguments(thread->args, task, thread->compat);
	if (rule->variants)
		slot = variant_of(slot, thread->args[clamp(rule->selector, 5)]);
	thread->slot = slot;
	thread->retry = thread->held_size = 0;
	draft->enter.header =
		(struct header){RECORD_ENTER, 0, slot, thread->identified_as, 0, number, now};
	__builtin_memcpy(draft->enter.args, thread->args, sizeof(thread->args));
}

static __always_inline int augment(void *ctx, struct draft *draft, struct thread *thread, u32 size,
				   u32 steps)
{
	__builtin_memcpy(draft->values, thread->args, sizeof(thread->args));
	draft->slot = thread->slot;
	draft->size = size;
	draft->todo = steps;
	draft->failed = 0;
	return proceed(ctx, draft);
}

SEC("raw_tp/sys_enter")
int sys_enter(struct raw_context *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u32 number = ctx->args[1], compat = in_32_bit_call(task), slot = slot_of(number, compat);
	u32 flags = rule_at(slot)->flags;

	if (!started) {
		if (!(flags & EXECUTES))
			return 0;
		started = 1;
	}
	if (!(flags & SELECTED))
		return 0;
	struct thread *thread = traced_thread(task);

	if (!thread)
		return 0;
	thread->base_slot = slot;
	thread->compat = compat;
	thread->place = IN_CALL;
	thread->since = bpf_ktime_get_ns();
	if (!send_calls)
		return 0;
	struct draft *draft = draft_for(0);

	if (!draft || introduce(thread, task)) {
		thread->place = UNSENT;
		return lose();
	}
	begin(draft, thread, task, number, thread->since);
	draft->owner = bpf_get_current_task();
	return augment(ctx, draft, thread, sizeof(draft->enter), rule_at(thread->slot)->entering);
}

static __always_inline struct sum *sum_in(void *map, struct sum_key *key)
{
	struct sum *sum = bpf_map_lookup_elem(map, key);

	if (sum)
		return sum;
	struct sum empty = {.least = ~0ull};

	bpf_map_update_elem(map, key, &empty, ONLY_IF_NEW);
	return bpf_map_lookup_elem(map, key);
}

static __always_inline void add_up(struct thread *thread, struct task_struct *task, u32 error,
				   u64 now, u32 timed)
{
	struct sum_key key = {thread->identified_as, thread->base_slot, error};
	struct sum *sum = sum_in(&sums, &key);
	u64 spent = now - thread->since, high = spent >> 32, low = (u32)spent;

	if (sum) {
		sum->pid = thread->pid, sum->tid = thread->tid, sum->last = now;
		sum->comm[0] = ((u64 *)task->comm)[0], sum->comm[1] = ((u64 *)task->comm)[1];
	} else {
		/* With too many threads, the rest are summed by CPU, which also needs no lock. */
		key.thread = bpf_get_smp_processor_id();
		sum = sum_in(&spilled_sums, &key);
		if (!sum) {
			__sync_fetch_and_add(&unsummed, 1);
			return;
		}
	}
	sum->calls++;
	if (!timed)
		return;
	sum->timed++;
	sum->total += spent;
	if (spent < sum->least)
		sum->least = spent;
	if (spent > sum->most)
		sum->most = spent;
	/* The sum of squares has 128 bits, as one call of five seconds would overflow 64. */
	sum->squares_low += spent * spent;
	sum->squares_high += high * high + ((2 * high * low + (low * low >> 32)) >> 32) +
			     (sum->squares_low < spent * spent);
}

static __always_inline u32 number_at_exit(struct task_struct *task)
{
	void *regs = (void *)bpf_task_pt_regs(task);
	u32 number;

	if (on_arm64) {
		number = ((struct pt_regs___arm64 *)regs)->syscallno;
		asm volatile("/* arm64 */" : "+r"(number));
	} else {
		number = ((struct pt_regs___x86 *)regs)->orig_ax;
		asm volatile("/* x86 */" : "+r"(number));
	}
	return number;
}

SEC("raw_tp/sys_exit")
int sys_exit(struct raw_context *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, 0);
	u32 place = thread ? thread->place : BETWEEN_CALLS, number = 0;
	s64 ret = ctx->args[1];

	/* An exit has no entry if the call began before we did, or if seccomp refused it. */
	if (place == BETWEEN_CALLS) {
		number = number_at_exit(task);
		u32 compat = in_32_bit_call(task), slot = slot_of(number, compat);
		u32 flags = rule_at(slot)->flags;

		if (!(flags & SELECTED) || number == ~0u || !started ||
		    (flags & (FORKS | EXECUTES) && !ret))
			return 0;
		thread = traced_thread(task);
		if (!thread)
			return 0;
		thread->base_slot = slot;
		thread->compat = compat;
	} else if (thread->identified_as != task->pid) {
		identify();
	}
	u64 now = bpf_ktime_get_ns();

	thread->place = BETWEEN_CALLS;
	if (place == BETWEEN_CALLS)
		thread->since = now;
	if (thread->compat)
		ret = (u32)ret >= (u32)-MAX_ERRNO ? (s64)(s32)ret : (s64)(u32)ret;
	u32 error = ret < 0 && ret >= -MAX_ERRNO ? -ret : 0;
	u32 interrupted = error == EINTR || (error >= ERESTARTSYS && error <= ERESTART_RESTARTBLOCK);

	/* A thread that is being killed never sees this result. */
	if (interrupted && task->pending.signal.sig[0] & 1 << (SIGKILL - 1))
		return 0;
	if ((only_failures && !error) || now - thread->since < min_duration)
		return 0;
	if (sum_calls)
		add_up(thread, task, error, now, place != BETWEEN_CALLS);
	if (!send_calls || place == UNSENT)
		return 0;
	struct draft *draft = draft_for(1);

	if (!draft || introduce(thread, task))
		return lose();
	if (place == BETWEEN_CALLS) {
		begin(draft, thread, task, number, now);
		draft->enter.header.late = 1;
		thread->retry = rule_at(thread->slot)->repeatable;
		if (send(&draft->enter, sizeof(draft->enter)))
			return lose();
	} else if (FILTERED && thread->held_size) {
		((struct header *)thread->held)->thread = thread->identified_as;
		if (send(thread->held, clamp(thread->held_size, HELD_MAX)))
			return lose();
	}
	struct rule *rule = rule_at(thread->slot);
	u32 steps = !error ? rule->succeeded : interrupted ? rule->interrupted : 0;

	draft->exit = (struct exit_record){
		{RECORD_EXIT, 0, thread->slot, thread->identified_as, .time = now}, ret};
	draft->values[VALUE_RET] = ret;
	return augment(ctx, draft, thread, sizeof(draft->exit), steps | rule->exiting | thread->retry);
}

/* The fallback for calls with nothing to copy, and the end of every chain of augmenters. */
SEC("!raw_tp/unaugmented")
int unaugmented(void *ctx)
{
	struct draft *draft = current_draft();

	if (!draft)
		return 0;
	u64 size = clamp(draft->size, sizeof(draft->bytes));

	if (draft->enter.header.kind == RECORD_EXIT)
		return send(draft->bytes, size) ? lose() : 0;
	draft->owner = 0;
	u32 hold = FILTERED && size <= HELD_MAX, unsent = !hold && send(draft->bytes, size);

	if (!hold && !unsent && !draft->failed)
		return 0;
	struct thread *thread = bpf_task_storage_get(&threads, bpf_get_current_task_btf(), NULL, 0);

	if (!thread)
		return lose();
	thread->retry = draft->failed & rule_at(draft->slot)->repeatable;
	if (hold) {
		bpf_probe_read_kernel(thread->held, clamp(size, HELD_MAX), draft->bytes);
		thread->held_size = size;
	} else if (unsent) {
		thread->place = UNSENT;
		lose();
	}
	return 0;
}

/* The old memory is gone, so point what must be read again at its copy on the new stack. */
SEC("raw_tp/sched_process_exec")
int executed(struct raw_context *ctx)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, 0);
	struct linux_binprm *program = (void *)ctx->args[2];

	if (!thread || thread->place != IN_CALL || !thread->retry)
		return 0;
	/* Step 0 is the path, and step 1 argv. For a script, the kernel has changed argv. */
	u64 path = clamp(rule_at(thread->slot)->steps[0].address.from, 1);
	u32 same_path = !BPF_CORE_READ(program, fdpath);
	u32 same_argv = BPF_CORE_READ(program, interp) == BPF_CORE_READ(program, filename) &&
			thread->compat == in_32_bit_call(task);

	thread->retry &= same_path | same_argv << 1;
	thread->args[path] = BPF_CORE_READ(program, exec);
	thread->args[path + 1] = BPF_CORE_READ(program, p) + (thread->compat ? 4 : 8);
	return 0;
}

static __always_inline int notify(struct header *record, u64 size)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct thread *thread = started ? traced_thread(task) : NULL;

	if (!thread)
		return 0;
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
