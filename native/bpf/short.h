/*
 * A shortcut for the commonest calls: those that copy nothing, or one short buffer.
 * Their records need no draft, and are written straight into the thread and the ring.
 */
#pragma once

#include "augmenters.h"

#define SHORT_MAX 32
#define SHORT_ROOM (sizeof(struct capture) + SHORT_MAX)
#define FILLER (~0ull) /* no capture starts like this, so the reader stops here */

struct short_copy {
	u64 address, total, size;
};

/* Are these steps only one, which copies at most SHORT_MAX bytes of a buffer? */
static __always_inline int is_short(struct rule *rule, u32 steps, u64 *values,
				    struct short_copy *copy)
{
	struct step *step = &rule->steps[0];

	if (steps != 1 || !(rule->flags & STARTS_WITH_BUFFER))
		return 0;
	u64 count = values[step->count.from % VALUES], bound = values[step->bound.from % VALUES];

	copy->address = values[step->address.from % VALUES];
	copy->total = count < bound ? count : bound;
	copy->size = copy->total < string_length ? copy->total : string_length;
	/* Counts of 32 bits may have anything above those. */
	return copy->address && copy->size <= SHORT_MAX && !((count | bound) >> 32);
}

/*
 * Fill SHORT_MAX bytes, or fail. The kernel has least to check if it copies to the true stack,
 * which a function keeps only while its frame is this small.
 */
static __noinline long read_short(u64 *to, u64 size, u64 address)
{
	u64 words[SHORT_MAX / 8] = {FILLER, FILLER, FILLER, FILLER};
	long error = bpf_probe_read_user(words, clamp(size, SHORT_MAX), (void *)address);

	__builtin_memcpy(to, words, SHORT_MAX);
	return error;
}

/* Write that step's capture in SHORT_ROOM bytes. Fails if the memory is unreadable. */
static __always_inline long capture_short(u64 *to, struct short_copy *copy)
{
	*(struct capture *)to = (struct capture){0, CAPTURE_OK, copy->size, copy->total};
	return read_short(to + 1, copy->size, copy->address);
}

/*
 * Send an exit with its held entry, and `room` bytes for the captures of either. The kernel
 * reserves only constant sizes. Fails if there is no room, or if the memory is unreadable.
 */
static __always_inline long send_short(struct thread *thread, struct exit_record *exit,
				       struct short_copy *copy, const u32 room)
{
	struct {
		struct exit_record exit;
		struct enter_record enter;
		u64 words[];
	} *record = bpf_ringbuf_reserve(&records, sizeof(*record) + room, 0);

	if (!record)
		return -1;
	record->exit = *exit;
	__builtin_memcpy(&record->enter, &thread->held, sizeof(record->enter) + (copy ? 0 : room));
	if (copy && capture_short(record->words, copy)) {
		bpf_ringbuf_discard(record, NO_WAKEUP);
		return -1;
	}
	bpf_ringbuf_submit(record, NO_WAKEUP);
	return 0;
}
