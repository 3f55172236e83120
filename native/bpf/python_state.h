/* The settings, maps and records of the walker. bpfload/stacks/python/news.py reads the records. */
#pragma once

#include "kernel.h"

#define VERSIONS 5
#define NO_MEMBER 255
#define SLOTS 4
#define KEY_BLOCKS 32
#define KNOWN 65536
#define MOST_FRAMES 1024
#define MOST_ENTRIES (MOST_FRAMES + 127)
#define NEARBY 1024
#define NAME_ROOM 256
#define FILE_ROOM 1024
#define LINES_ROOM 131072
#define NO_PLACE (-0x7fffffff - 1)
#define NATIVE (-2)

enum { NEXT, STOP }; /* what a callback tells bpf_loop */
enum { NO_STACK, LOST_STACK };
enum { CODE, STACK };
enum { AT_END, TOO_DEEP, BROKEN };

/* The planner fills each member from the CPythonLayout's field of that name. */
struct layout {
	u8 minor, object_type, object_size, type_basic_size, type_dealloc, bytes_data;
	u8 str_length, str_state, str_kind_shift, str_compact_mask, str_ascii_mask;
	u8 str_ascii_data, str_compact_data, str_data_pointer;
	u8 thread_id, thread_cframe, thread_frame, cframe_previous, cframe_frame;
	u8 frame_previous, frame_code, frame_instruction, frame_owner;
	u8 code_size, code_name, code_file, code_line_table, code_first_line, code_first_traceable;
	u8 code_instructions;
};

struct machine {
	u64 thread_pointer; /* in a task_struct; it points into the C library's struct pthread */
	u64 pointer_into_thread, keys; /* in that struct */
	u64 frame_pointer, stack_pointer; /* in pt_regs */
	u64 code_mask; /* the other bits of a return address are its signature */
};

const volatile struct machine machine SEC(".rodata.python");
const volatile struct layout layouts[VERSIONS] SEC(".rodata.python");

/* The keys and numbers that have been sent. One that is displaced is only sent again. */
u64 known[KNOWN] SEC(".bss.python");

/* A str's characters, or a bytes object's bytes. The width 0 means that they are unreadable. */
struct text {
	u64 data;
	u32 size, width;
};

struct code {
	u32 kind;
	s32 first_line;
	u64 key;
	struct text name, file, lines;
	u8 name_bytes[NAME_ROOM], file_bytes[FILE_ROOM], line_bytes[];
};

/*
 * A Python frame: its code's key, its instruction, and the place of its run if it is the last.
 * Or a native one: a return address, NATIVE, and the place just above where that is kept.
 */
struct entry {
	u64 code;
	s32 instruction, place; /* a place is an address in the C stack, less `base` */
};

struct stack {
	u32 kind;
	u16 minor, is_cut;
	u64 number, base;
	u64 interpreter; /* an address in its code */
	struct entry entries[MOST_ENTRIES]; /* innermost first */
};

/* All state is here, where the verifier does not follow it, so that it sees each loop once. */
struct scratch {
	u64 claimants, with_links, self, thread, frame, instruction, last_place;
	u64 cframe, outer_cframe, outer_frame, code, code_type, key, file_object, file_hash;
	u32 versions, count, in_runs, ending, has_lost, owner;
	s32 first_line, first_traceable;
	struct text name, file, lines;
	u64 words[64], blocks[KEY_BLOCKS];
	u64 nearby_start, nearby_end;
	u8 object[256 + 64], nearby[NEARBY + 256 + 8];
	struct stack stack;
	struct layout layout;
};

struct walk {
	struct scratch *scratch;
	struct task_struct *task; /* NULL for the current one */
};

MAP(python_scratch, MAP_PERCPU_ARRAY, SLOTS, 0, u32, struct scratch);

struct {
	__uint(type, MAP_RINGBUF);
	__uint(max_entries, 1 << 23);
} python_news SEC(".maps");

static __always_inline long read(struct walk *walk, void *to, u64 size, u64 from)
{
	if (walk->task)
		return bpf_copy_from_user_task(to, size, (void *)from, walk->task, 0);
	return bpf_probe_read_user(to, size, (void *)from);
}

/* Of the object that was read last. */
static __always_inline u64 word(struct scratch *s, u8 offset)
{
	return *(u64 *)(s->object + offset);
}

static __always_inline u64 mix(u64 hash, u64 value)
{
	hash = (hash ^ value) * 0x9e3779b97f4a7c15;
	return hash ^ hash >> 32;
}

static __always_inline int is_known(u64 key)
{
	return known[(key >> 8) % KNOWN] == key;
}

static __always_inline void mark_known(u64 key)
{
	known[(key >> 8) % KNOWN] = key;
}
