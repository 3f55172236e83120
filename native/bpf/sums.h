/* The summary: counts and times for each thread, call and errno. */
#pragma once

#include "state.h"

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
