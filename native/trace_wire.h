/* The records that the tracer's BPF programs send to its formatter. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;

#define MAX_STEPS 12
#define STACK_STEP (MAX_STEPS - 1)
#define COMM_SIZE 16
#define padded(size) (((size) + 7) & ~7)

/* bpfload/trace/augmenter.py writes RECORD_AUGMENTED. */
enum { RECORD_ENTER, RECORD_EXIT, RECORD_THREAD, RECORD_SIGNAL, RECORD_GONE, RECORD_AUGMENTED };

struct header {
	u8 kind;
	u8 late; /* the call's entry was not seen, so this record was made at its exit */
	u16 slot; /* the call's place in the tables */
	u32 thread; /* its id outside any namespace */
	u32 lost; /* how many events had been lost by now, in all */
	s32 number; /* of the call or signal; a wait status; or the size of an exit's entry */
	u64 time;
};

/* Captures follow an entry and an exit. */
struct enter_record {
	struct header header;
	u64 args[6];
};

/* An entry that was held back lies between this and its captures. */
struct exit_record {
	struct header header;
	s64 ret;
};

/* Sent before a thread's first record, and whenever its name or id changes. */
struct thread_record {
	struct header header;
	u32 pid, tid; /* in the tracer's namespace */
	u32 previous; /* header.thread until now, or 0 for a new thread */
	u32 unused;
	char comm[COMM_SIZE];
};

struct signal_record {
	struct header header;
	s32 code, unused;
	u64 details[2]; /* the start of siginfo's union */
};

/* CAPTURE_MORE ends a list that was cut short. */
enum { CAPTURE_OK, CAPTURE_UNREADABLE, CAPTURE_MORE };

/* Memory that a step copied: `size` bytes follow, padded, of the `total` that there were. */
struct capture {
	u8 step;
	u8 state;
	u16 size;
	u32 total;
};
