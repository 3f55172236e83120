/*
 * The tracer's settings and maps.
 *
 * rule       what to do for one system call; bpfload/trace/rules.py writes them
 * step       one thing that a rule copies, such as a path or a buffer
 * shape      the kind of a step. Each has one augmenter, which all calls share
 * draft      the record being made on this CPU
 */
#pragma once

#include "kernel.h"

#define ABI_SLOTS 512 /* for each of the 64-bit and 32-bit ABIs; the last is for unknown numbers */
#define SLOTS 1280 /* the rest are variants */
#define MAX_VARIANTS 24
#define CAPTURE_MAX 32768
#define RECORD_MAX 65536
#define HELD_MAX 512

enum { STRING, BYTES, STRINGS, IOVEC, FD_PATH, STACK, MESSAGES };
enum { VALUE_RET = 6, VALUE_ZERO, VALUES };
/* BITS are rounded up to bytes. A CAPABILITY_VERSION says how many structs there are. */
enum { ITEMS, BITS, CAPABILITY_VERSION };

/* values[from] + offset, or what lies at that address, cut to `width` bytes. */
struct operand {
	u8 from, indirect, width;
	u8 form; /* of a count */
	u32 offset;
};

/* Copy min(count, bound) items of `unit` bytes, up to `limit` bytes (0: string_length). */
struct step {
	u32 shape;
	u16 unit, limit;
	struct operand address, count, bound;
};

/* STARTS_WITH_BUFFER: step 0 copies BYTES, and each of its operands is one of the values. */
enum { SELECTED = 1, FORKS = 2, EXECUTES = 4, STARTS_WITH_BUFFER = 8 };

struct rule {
	u8 flags;
	/* A variant is a rule of its own, for calls in which args[selector] & mask == match. */
	u8 selector;
	u16 first_variant, variants;
	/* Sets of steps: when each runs, and which may run again at the exit if they failed. */
	u16 entering, succeeded, interrupted, repeatable, exiting;
	u32 mask, match;
	struct step steps[MAX_STEPS];
};

const volatile u8 on_arm64;
const volatile u8 send_calls, sum_calls, count_calls, only_failures, only_listed_threads;
const volatile u8 sifts_exits; /* a chosen call's exit can be told by its number */
const volatile u8 seccomp_refusal; /* the low byte of what seccomp's function then returns */
const volatile u32 shapes; /* those that the chosen calls have, so that no other is verified */
const volatile u32 pid_namespace, string_length, drafts_per_cpu;
const volatile u64 min_duration;

struct rule rules[SLOTS] SEC(".bss.rules");
u64 lost, unsummed, returned;
u64 burst_gap; /* an entry is held if it comes this soon after its thread's last record */
u8 by_functions; /* which hooks count, as both kinds are attached while one takes over */

/* Until its execve, a held command is still running our code. */
enum { IDLE, AWAITING_EXECVE, TRACING };
u8 phase;

/* Where a thread is: UNSENT is inside a call whose entry was lost. */
enum { BETWEEN_CALLS, IN_CALL, UNSENT };

struct thread {
	u64 since, last_sent, values[VALUES], comm[2];
	u32 pid, tid;
	u32 identified_as, introduced_as; /* its global id when those were found, and when sent */
	u16 slot, base_slot, retry;
	u8 ignored, place, compat;
	u32 held_size; /* 0 unless `held` is an entry that waits for its exit */
	union {
		struct enter_record enter;
		u8 bytes[HELD_MAX];
	} held;
};

struct draft {
	u64 values[VALUES];
	u32 slot, size, step, failed, path_start, is_taken;
	union {
		struct enter_record enter;
		struct exit_record exit;
		u8 bytes[RECORD_MAX + CAPTURE_MAX + 32];
	};
	char path[2 * PATH_MAX];
};

struct sum_key {
	u32 thread;
	u16 slot, error;
};

struct sum {
	u64 calls, timed, total, least, most, squares_low, squares_high, last, comm[2];
	u32 pid, tid;
};

/* The roles that `listed` gives to ids. */
enum { IGNORED_PROCESS = 1, CHOSEN_THREAD = 2 };

/* A per-CPU map's values are too small. */
MAP(drafts, MAP_ARRAY, 2, 0, u32, struct draft);
MAP(listed, MAP_HASH, 4096, NO_PREALLOC, u32, u32);
MAP(sums, MAP_HASH, 1 << 17, NO_PREALLOC, struct sum_key, struct sum);
MAP(spilled_sums, MAP_HASH, 1 << 13, NO_PREALLOC, struct sum_key, struct sum);

struct {
	__uint(type, MAP_TASK_STORAGE);
	__uint(map_flags, NO_PREALLOC);
	__type(key, int);
	__type(value, struct thread);
} threads SEC(".maps");

struct {
	__uint(type, MAP_RINGBUF);
	__uint(max_entries, 1 << 25);
} records SEC(".maps");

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

static __always_inline struct rule *rule_at(u64 slot)
{
	return &rules[clamp(slot, SLOTS - 1)];
}

/*
 * One program may preempt another, though never itself. So each tracepoint has a draft of its own
 * on every CPU, and the many programs at functions share the two after those.
 */
enum { FOR_SYS_ENTER, FOR_SYS_EXIT, FOR_FUNCTION };

static __always_inline struct draft *take_draft(u32 user)
{
	u32 key = drafts_per_cpu * bpf_get_smp_processor_id() + user;
	struct draft *draft = bpf_map_lookup_elem(&drafts, &key);

	if (user != FOR_FUNCTION || !draft || !__sync_lock_test_and_set(&draft->is_taken, 1))
		return draft;
	key++;
	draft = bpf_map_lookup_elem(&drafts, &key);
	return draft && !__sync_lock_test_and_set(&draft->is_taken, 1) ? draft : NULL;
}

static __always_inline int put_back(struct draft *draft, u32 user)
{
	if (user == FOR_FUNCTION)
		*(volatile u32 *)&draft->is_taken = 0;
	return 0;
}
