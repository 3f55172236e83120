/* From a thread's state to the entries of its stack. */
#pragma once

#include "python_code.h"

enum { OWNED_BY_GENERATOR = 1, OWNED_BY_C_STACK = 3 };

static __always_inline int append(struct scratch *s, u64 code, s32 instruction, s32 place)
{
	if (s->count >= MOST_ENTRIES)
		return 0;
	s->stack.entries[clamp(s->count, MOST_ENTRIES - 1)] = (struct entry){code, instruction, place};
	s->count++;
	return 1;
}

static __always_inline s32 distance(struct scratch *s, u64 place)
{
	s64 from_base = place - s->stack.base;

	return from_base == (s32)from_base ? from_base : 0;
}

/* A run is the frames of one call of _PyEval_EvalFrameDefault. `place` is a local of that call. */
static __always_inline void end_run(struct scratch *s, u64 place)
{
	if (s->count == s->in_runs)
		return;
	if (!s->in_runs)
		s->stack.base = place;
	s->stack.entries[clamp(s->count - 1, MOST_ENTRIES - 1)].place = distance(s, place);
	s->in_runs = s->count;
	s->last_place = place;
}

static __always_inline u64 pointer_at(struct walk *walk, u64 address)
{
	read(walk, walk->scratch->words, 8, address); /* a failure leaves zeros */
	return walk->scratch->words[0];
}

/* Before 3.12, each call has a "C frame". In 3.11 the next of those knows where the run ends. */
static __always_inline void enter_cframe(struct walk *walk, u64 cframe)
{
	struct scratch *s = walk->scratch;

	s->cframe = cframe;
	s->outer_cframe = pointer_at(walk, cframe + s->layout.cframe_previous);
	if (s->layout.minor == 11 && s->outer_cframe)
		s->outer_frame = pointer_at(walk, s->outer_cframe + s->layout.cframe_frame);
}

/* A read costs much the same whatever its size, and from 3.11 a frame's callers lie below it. */
static __always_inline u8 *read_frame(struct walk *walk)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;
	u64 end = s->frame + (l->minor == 10 ? l->frame_instruction + 4 : l->frame_owner + 1);

	if (s->frame < s->nearby_start || end > s->nearby_end) {
		u64 start = l->minor == 10 ? s->frame : s->frame & -4096;

		s->nearby_start = end - clamp(end - start, NEARBY);
		s->nearby_end = end;
		if (read(walk, s->nearby, clamp(end - start, NEARBY), s->nearby_start))
			return NULL;
	}
	return s->nearby + clamp(s->frame - s->nearby_start, NEARBY);
}

static long next_frame(u64 index, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;

	if (l->minor == 11 && s->outer_cframe && s->frame == s->outer_frame) {
		end_run(s, s->cframe);
		enter_cframe(walk, s->outer_cframe);
		return NEXT;
	}
	if (!s->frame || s->count == MOST_FRAMES) {
		s->ending = s->frame ? TOO_DEEP : AT_END;
		return STOP;
	}
	u8 *frame = read_frame(walk);

	if (!frame)
		return STOP;
	s->owner = l->minor == 10 ? 0 : frame[l->frame_owner];
	if (s->owner >= OWNED_BY_C_STACK)
		end_run(s, s->frame);
	s->frame = *(u64 *)(frame + l->frame_previous);
	if (s->owner >= OWNED_BY_C_STACK)
		return NEXT;
	s->instruction = *(u64 *)(frame + l->frame_instruction);
	if (!identify_code(walk, *(u64 *)(frame + l->frame_code) & ~3ull)) /* 3.14 tags the pointer */
		return STOP;
	if (l->minor == 10) {
		append(s, s->key, (s32)s->instruction, NO_PLACE);
		end_run(s, s->cframe);
		if (s->outer_cframe)
			enter_cframe(walk, s->outer_cframe);
		return NEXT;
	}
	s64 instruction = (s64)(s->instruction - s->code - l->code_instructions) >> 1;

	/* Python itself shows no frame that has yet to reach its first traceable instruction. */
	if (s->owner == OWNED_BY_GENERATOR || instruction >= s->first_traceable)
		append(s, s->key, instruction < 0 ? -1 : instruction, NO_PLACE);
	return NEXT;
}

static __always_inline void walk_frames(struct walk *walk)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;

	s->count = s->in_runs = s->code = s->code_type = s->stack.base = s->last_place = 0;
	s->file_object = s->nearby_end = 0;
	s->ending = BROKEN;
	if (l->minor < 13)
		enter_cframe(walk, pointer_at(walk, s->thread + l->thread_cframe));
	s->frame = pointer_at(walk, l->thread_frame == NO_MEMBER ? s->cframe + l->cframe_frame :
								  s->thread + l->thread_frame);
	bpf_loop(2 * MOST_FRAMES + 2, next_frame, walk, 0);
	s->stack.is_cut = s->ending != AT_END || s->count != s->in_runs;
	/* Frames that lead to no end of a run were caught as they were being linked. */
	if (s->ending != TOO_DEEP)
		s->count = s->in_runs;
}
