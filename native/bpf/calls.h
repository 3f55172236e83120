/*
 * What happens at the entry and at the exit of a chosen call, whichever hook has seen it.
 *
 * A record in the ring costs more than anything else here. So a thread that makes calls in quick
 * succession holds each entry back, and its exit sends both as one record. Should such a call
 * block, the reader finds its entry through the iterator `held_entries`.
 */
#pragma once

#include "registers.h"
#include "short.h"
#include "sums.h"
#include "threads.h"

#define FILTERED (only_failures || min_duration)

__noinline int variant_of(u32 slot, u32 selector)
{
	struct rule *rule = rule_at(slot);

	for (u32 index = 0; index < MAX_VARIANTS && index < rule->variants; index++)
		if (rule_at(rule->first_variant + index)->match == (selector & rule->mask))
			return rule->first_variant + index;
	return slot;
}

/* Write the record of an entry in the thread, and note there what its exit will need. */
static __always_inline void begin(struct thread *thread, struct task_struct *task, u32 number)
{
	struct rule *rule = rule_at(thread->base_slot);
	u32 slot = thread->base_slot;

	read_arguments(thread->values, task, thread->compat);
	if (rule->variants)
		slot = variant_of(slot, thread->values[clamp(rule->selector, 5)]);
	thread->slot = slot;
	thread->retry = thread->held_size = 0;
	thread->held.enter.header = (struct header){
		RECORD_ENTER, 0, slot, thread->identified_as, 0, number, thread->since};
	__builtin_memcpy(thread->held.enter.args, thread->values, sizeof(thread->held.enter.args));
}

/* Add to the `size` bytes of the draft what these steps copy. Gives the new size. */
static __always_inline u64 augment(struct draft *draft, struct thread *thread, u32 size, u32 steps)
{
	if (!steps)
		return size;
	__builtin_memcpy(draft->values, thread->values, sizeof(thread->values));
	draft->slot = thread->slot;
	draft->size = size;
	draft->failed = 0;
	run_steps(draft, steps);
	return clamp(draft->size, sizeof(draft->bytes));
}

/* No exit will send the entry that the thread holds: it has ended, or its exit went unseen. */
static __always_inline void send_held(struct thread *thread)
{
	u64 size = clamp(thread->held_size, HELD_MAX);

	if (!size || FILTERED)
		return;
	thread->held_size = 0;
	thread->held.enter.header.thread = thread->introduced_as;
	if (send(&thread->held, size))
		lose();
}

/* Its exit will not be sent either. */
static __always_inline int lose_entry(struct thread *thread)
{
	thread->place = UNSENT;
	thread->held_size = 0;
	return lose();
}

/* Global, like `draft_exit`, so that the verifier goes through it only once. */
__noinline int draft_entry(struct thread *thread, u32 may_hold, u32 user)
{
	struct draft *draft = thread ? take_draft(user) : NULL;

	if (!draft)
		return thread ? lose_entry(thread) : 0;
	struct rule *rule = rule_at(thread->slot);

	draft->enter = thread->held.enter;
	u64 size = augment(draft, thread, sizeof(draft->enter), rule->entering);

	thread->retry = rule->entering ? draft->failed & rule->repeatable : 0;
	if (may_hold && size <= HELD_MAX) {
		bpf_probe_read_kernel(&thread->held, clamp(size, HELD_MAX), draft->bytes);
		thread->held_size = size;
	} else if (send(draft->bytes, size)) {
		lose_entry(thread);
	}
	return put_back(draft, user);
}

static __always_inline int enter(struct task_struct *task, u32 number, u32 user)
{
	u32 compat = in_32_bit_call(task), slot = slot_of(number, compat);
	u32 flags = rule_at(slot)->flags;

	if (phase != TRACING) {
		if (phase == IDLE || !(flags & EXECUTES))
			return 0;
		phase = TRACING;
	}
	if (!(flags & SELECTED))
		return 0;
	struct thread *thread = traced_thread(task);

	if (!thread)
		return 0;
	u64 now = bpf_ktime_get_ns();
	u32 may_hold = FILTERED || now - thread->last_sent < burst_gap;

	thread->base_slot = slot;
	thread->compat = compat;
	thread->place = IN_CALL;
	thread->since = now;
	if (!send_calls)
		return 0;
	send_held(thread);
	begin(thread, task, number);
	struct rule *rule = rule_at(thread->slot);
	struct short_copy copy;

	if (may_hold && !rule->entering) {
		thread->held_size = sizeof(struct enter_record);
		return 0;
	}
	if (may_hold && is_short(rule, rule->entering, thread->values, &copy) &&
	    !capture_short((void *)(&thread->held.enter + 1), &copy)) {
		thread->held_size = sizeof(struct enter_record) + SHORT_ROOM;
		return 0;
	}
	return introduce(thread, task) ? lose_entry(thread) : draft_entry(thread, may_hold, user);
}

/* The entry that the thread has held, if any, goes between the exit and the exit's captures. */
__noinline int draft_exit(struct thread *thread, struct exit_record *exit, u32 steps, u32 user)
{
	struct draft *draft = thread && exit ? take_draft(user) : NULL;

	if (!draft)
		return -1;
	u64 size = clamp((u32)exit->header.number, HELD_MAX);

	draft->exit = *exit;
	bpf_probe_read_kernel(&draft->exit + 1, size, &thread->held);
	int error = send(draft->bytes, augment(draft, thread, sizeof(*exit) + size, steps));

	put_back(draft, user);
	return error;
}

static __always_inline int send_exit(struct thread *thread, s64 ret, u64 now, u32 steps, u32 user)
{
	u32 size = thread->held_size, captured = size - sizeof(struct enter_record);
	struct exit_record exit = {
		{RECORD_EXIT, 0, thread->slot, thread->identified_as, lost, size, now}, ret};
	struct short_copy copy;
	long is_unsent = 1;

	thread->held_size = 0;
	thread->values[VALUE_RET] = ret;
	if (!steps && !captured)
		is_unsent = send_short(thread, &exit, NULL, 0);
	else if (!steps && captured == SHORT_ROOM)
		is_unsent = send_short(thread, &exit, NULL, SHORT_ROOM);
	else if (!captured && is_short(rule_at(thread->slot), steps, thread->values, &copy))
		is_unsent = send_short(thread, &exit, &copy, SHORT_ROOM);
	if (is_unsent && draft_exit(thread, &exit, steps, user))
		return lose();
	thread->last_sent = now;
	return 0;
}

static __always_inline int leave(struct task_struct *task, s64 ret, u32 user)
{
	struct thread *thread = bpf_task_storage_get(&threads, task, NULL, 0);
	u32 place = thread ? thread->place : BETWEEN_CALLS, number = 0;

	/* An exit has no entry if the call began before we did, or if seccomp refused it. */
	if (place == BETWEEN_CALLS) {
		number = saved_number(task);
		u32 compat = in_32_bit_call(task), slot = slot_of(number, compat);
		u32 flags = rule_at(slot)->flags;

		if (!(flags & SELECTED) || number == NO_CALL || phase != TRACING ||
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
	if (count_calls)
		__sync_fetch_and_add(&returned, 1);
	if (!send_calls || place == UNSENT)
		return 0;
	if (introduce(thread, task)) {
		thread->held_size = 0;
		return lose();
	}
	if (place == BETWEEN_CALLS) {
		begin(thread, task, number);
		thread->held.enter.header.late = 1;
		thread->held_size = sizeof(struct enter_record);
		thread->retry = rule_at(thread->slot)->repeatable;
	}
	struct rule *rule = rule_at(thread->slot);
	u32 steps = !error ? rule->succeeded : interrupted ? rule->interrupted : 0;

	return send_exit(thread, ret, now, steps | rule->exiting | thread->retry, user);
}
