/*
 * The walker of CPython's frames. scripts/build-tracer compiles this, and the planner links it
 * into each program that asks for a Python stack.
 *
 * It is told nothing about any process, so it is right from a new interpreter's first frame. A
 * thread's state is that one of its pthread keys' values which points back at the thread, and the
 * version is the one whose layout leads from there to code objects of that version's size. The
 * reader still checks the version against the interpreter's file.
 *
 * A stack is known by its hash. It is sent when it is first seen, after any new code objects.
 */
#include "python_frames.h"

#define KEY_WORDS 64 /* a block of 32 of glibc's keys, each a sequence number and a value */
#define THREAD_STATE_SIZE 184
#define MOST_LINKS 127
#define WIDEST_FRAME 65536

char LICENSE[] SEC("license") = "GPL";
const char source_digest[] SEC(".source") = SOURCE_DIGEST;

static long try_key(u64 index, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	u64 value = s->words[index % KEY_WORDS];

	if (value < 4096 || read(walk, s->object, THREAD_STATE_SIZE, value))
		return NEXT;
	for (int version = 0; version < VERSIONS; version++)
		s->versions |= (word(s, layouts[version].thread_id) == s->self) << version;
	s->thread = value;
	return s->versions ? STOP : NEXT;
}

/* The first block lies in the thread's struct. After it are pointers to all, itself included. */
static long try_block(u64 index, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	u64 first = s->self + machine.keys;

	if (index == 1 && (read(walk, s->blocks, sizeof(s->blocks), first + 8 * KEY_WORDS) ||
			   s->blocks[0] != first))
		return STOP;
	u64 block = index ? s->blocks[index % KEY_BLOCKS] : first;

	if (block && !read(walk, s->words, 8 * KEY_WORDS, block))
		bpf_loop(KEY_WORDS, try_key, walk, 0);
	return s->versions ? STOP : NEXT;
}

/* Unlike the interpreter's own thread-local variable, the key holds while the GIL is released. */
static __always_inline int find_thread(struct walk *walk, void *task)
{
	struct scratch *s = walk->scratch;

	s->versions = 0;
	if (bpf_probe_read_kernel(&s->self, 8, task + machine.thread_pointer) || !s->self)
		return 0;
	s->self -= machine.pointer_into_thread;
	bpf_loop(KEY_BLOCKS, try_block, walk, 0);
	return s->versions;
}

static __always_inline int is_frame_record(struct scratch *s, u64 address, u64 lowest)
{
	u64 known = s->last_place > lowest ? s->last_place : lowest;

	return address >= lowest && address < known + WIDEST_FRAME && !(address & 7);
}

/* Code without frame pointers leaves anything in that register, so a link must lead to another. */
static long follow_link(u64 index, struct walk *walk)
{
	struct scratch *s = walk->scratch;
	u64 above = s->frame + 16;

	if (read(walk, s->words, 16, s->frame))
		return STOP;
	if (s->words[0] && !is_frame_record(s, s->words[0], above))
		return STOP;
	if (!append(s, s->words[1] & machine.code_mask, NATIVE, distance(s, above)))
		return STOP;
	s->frame = s->words[0];
	return s->frame ? NEXT : STOP;
}

/* Add the native frames, and make the stack the same in any thread. */
static __always_inline void add_links(struct walk *walk, void *task)
{
	struct scratch *s = walk->scratch;
	void *registers = (void *)bpf_task_pt_regs(task);

	bpf_probe_read_kernel(&s->frame, 8, registers + machine.frame_pointer);
	bpf_probe_read_kernel(s->words, 8, registers + machine.stack_pointer);
	if (is_frame_record(s, s->frame, s->words[0]))
		bpf_loop(MOST_LINKS, follow_link, walk, 0);
	s->stack.base = 0;
}

static long hash_entry(u64 index, struct walk *walk)
{
	struct stack *stack = &walk->scratch->stack;
	struct entry *entry = &stack->entries[clamp(index, MOST_ENTRIES - 1)];

	stack->number = mix(mix(stack->number, entry->code), *(u64 *)&entry->instruction);
	return NEXT;
}

static __always_inline u64 publish(struct walk *walk)
{
	struct scratch *s = walk->scratch;
	struct stack *stack = &s->stack;
	u64 count = clamp(s->count, MOST_ENTRIES);

	stack->kind = STACK;
	stack->minor = s->layout.minor;
	stack->number = mix(mix(stack->interpreter, stack->base), stack->is_cut);
	bpf_loop(count, hash_entry, walk, 0);
	u64 number = stack->number = stack->number | 2; /* neither NO_STACK nor LOST_STACK */

	if (is_known(number))
		return number;
	count = clamp(s->count, MOST_ENTRIES);
	if (bpf_ringbuf_output(&python_news, stack,
			       sizeof(*stack) - sizeof(struct entry) * (MOST_ENTRIES - count), NO_WAKEUP))
		return LOST_STACK;
	mark_known(number);
	return number;
}

static long try_version(u64 version, struct walk *walk)
{
	struct scratch *s = walk->scratch;

	version = clamp(version, VERSIONS - 1);
	if (!(s->versions >> version & 1))
		return NEXT;
	s->layout = *(struct layout *)&layouts[version];
	walk_frames(walk);
	return s->count || s->has_lost ? STOP : NEXT;
}

/* A program can be preempted or interrupted, so whoever is a slot's only claimant has it. */
static __always_inline struct scratch *claim_scratch(void)
{
	for (u32 slot = 0; slot < SLOTS; slot++) {
		u32 key = slot;
		struct scratch *s = bpf_map_lookup_elem(&python_scratch, &key);

		if (!s)
			break;
		__sync_fetch_and_add(&s->claimants, 1);
		if (*(volatile u64 *)&s->claimants == 1)
			return s;
		__sync_fetch_and_add(&s->claimants, -1);
	}
	return NULL;
}

static __always_inline u64 stack_of(struct task_struct *task, int is_current, u64 with_links)
{
	struct walk walk = {claim_scratch(), is_current ? NULL : task};
	struct scratch *s = walk.scratch;
	u64 number = NO_STACK;

	if (!s)
		return LOST_STACK;
	s->count = s->has_lost = 0;
	s->with_links = with_links;
	if (find_thread(&walk, task))
		bpf_loop(VERSIONS, try_version, &walk, 0);
	if (s->has_lost) {
		number = LOST_STACK;
	} else if (s->count) {
		if (s->with_links)
			add_links(&walk, task);
		number = publish(&walk);
	}
	__sync_fetch_and_add(&s->claimants, -1);
	return number;
}

/* The number of the current thread's stack. `with_links` is for callers that unwind no copy. */
__noinline u64 python_stack(u64 with_links)
{
	return stack_of(bpf_get_current_task_btf(), 1, with_links);
}

/* Write the number of another thread's stack. It holds only if that thread sleeps meanwhile. */
SEC("iter.s/task")
int python_sleeper(struct task_iteration *ctx)
{
	struct task_struct *task = ctx->task;

	if (task) {
		u64 number = stack_of(task, 0, 0);

		bpf_seq_write(ctx->meta->seq, &number, sizeof(number));
	}
	return 0;
}
