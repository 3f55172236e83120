/*
 * The system call formatter. It knows no system call: bpfload/trace/tables.py compiles their
 * descriptions into the tables below. Records hold a traced program's bytes, so trust none.
 */
#pragma once

#include "text.h"
#include "trace_wire.h"

/* A string in the tables: its length << 24 | its offset. */
typedef u32 Word;

enum {
	/* Numbers, shown by the names from `first` on where any fit. */
	NODE_SIGNED,
	NODE_UNSIGNED,
	NODE_HEX,
	NODE_OCTAL,
	NODE_ADDRESS,
	NODE_FD, /* `step` copied its path */
	NODE_WAIT_STATUS,
	NODE_POINTER, /* to node `first`, which `step` copied, and perhaps `later_step` again */
	/* Data. */
	NODE_TEXT,
	NODE_BUFFER,
	NODE_STRUCT, /* of `count` nodes from `first` on */
	NODE_ARRAY, /* of node `first` */
	NODE_BITSET, /* whose first bit stands for the number `detail` */
	NODE_SOCKADDR, /* `step` copied the size of the caller's buffer */
	NODE_DIRENTS, /* with their names at offset `detail` */
	/* Lists of captures. */
	NODE_STRINGS,
	NODE_IOVECS,
	NODE_MESSAGES, /* of node `first`; each starts with what `step` copied */
	NODE_KINDS,
};

/*
 * SPLIT: a 32-bit call passes the upper half in the next argument.
 * HALVES: a capability set has its upper half in the next struct, if there is one.
 */
enum { OMIT_ZERO = 1, SPLIT = 2, HALVES = 4 };
#define CAPABILITY_STRUCT_SIZE 12

#define NO_STEP MAX_STEPS

typedef struct {
	u32 kind, options;
	Word name;
	u32 offset, size; /* within its parent; size 0 takes all the rest */
	u32 detail, bits; /* a bitfield has `bits` bits, from bit `detail` on */
	u32 first, count, step, later_step;
} Node;

/* A name applies to a number if number & mask == value. */
typedef struct {
	u64 mask, value;
	Word word, meaning;
} Name;

typedef struct {
	Word name; /* empty if the number is unknown */
	u32 arguments, result; /* nodes */
	/* The sets of arguments that the entries of a user's augmenter belong to. */
	u16 augmented[2];
} Call;

typedef struct {
	const Call *calls;
	const Node *nodes;
	const Name *names;
	const char *words;
	size_t call_count, node_count, name_count, words_size;
	u32 signals, errors; /* nodes that hold their names */
} Tables;

/* A capture, checked against the end of its record. */
typedef struct {
	Bytes bytes;
	u32 step, state, total;
	Bytes rest;
} Piece;

/* PYTHON is JSON in which a buffer is {"": HEX}. */
typedef enum { STYLE_NONE, STYLE_TEXT, STYLE_JSON, STYLE_PYTHON } Style;

/* What is known of one call, and how to write it. */
typedef struct {
	const Tables *tables;
	Out *out;
	Style style;
	bool utf8, colour;
	size_t invisible; /* bytes written that take no room on the screen */
	bool truncated, unreadable; /* set when such a value is written */
	u32 step_set, augmented_set; /* which items of the next two are valid */
	Bytes *steps; /* each step's first capture, and what follows it */
	Piece *augmented; /* by argument */
} Writer;

#define BOLD "\33[1m"
#define DIM "\33[2m"
#define RED "\33[31m"
#define GREEN "\33[32m"
#define YELLOW "\33[33m"
#define PLAIN "\33[m"

/* trace_tables.c */
int read_tables(Tables *tables, PyObject *tuple);

/* trace_numbers.c */
const Name *name_of(const Tables *tables, const Node *node, u64 value);
void write_plain_number(Writer *writer, u32 kind, u64 value);
void write_number(Writer *writer, const Node *node, u64 value);
void write_name_or_number(Writer *writer, const Node *node, u64 value);
void write_signal_name(Writer *writer, u64 number);

/* trace_values.c */
void index_captures(Writer *writer, Bytes captures);
void write_string(Writer *writer, Bytes bytes);
void write_pointer(Writer *writer, const Node *node, u64 address);
void write_value(Writer *writer, const Node *node, Bytes parent);
void write_augmented(Writer *writer, const Node *node, const Piece *piece);

/* trace_sockaddr.c */
void write_sockaddr(Writer *writer, const Node *node, Bytes bytes);

static inline void put_word(Writer *writer, Word word)
{
	put(writer->out, writer->tables->words + (word & 0xffffff), word >> 24);
}

static inline void paint(Writer *writer, const char *colour)
{
	if (writer->colour) {
		put(writer->out, colour, strlen(colour));
		writer->invisible += strlen(colour);
	}
}

static inline bool is_json(const Writer *writer)
{
	return writer->style != STYLE_TEXT;
}

#define PUT_BY_STYLE(writer, text, json) \
	(is_json(writer) ? PUT((writer)->out, json) : PUT((writer)->out, text))

/* Write `name: ` or `"name": `, after a comma unless it comes first. */
static inline __attribute__((always_inline))
void put_key(Writer *writer, const char *name, size_t size, bool first)
{
	Out *out = writer->out;
	bool is_quoted = is_json(writer);

	if (!has_room(out, size + 6))
		return;
	char *to = out->data + out->size;

	/* What is not wanted gets overwritten. */
	memcpy(to, ", ", 2);
	to += first ? 0 : 2;
	*to = '"';
	to += is_quoted;
	if (size)
		copy_short(to, name, size);
	to += size;
	*to = '"';
	memcpy(to + is_quoted, ": ", 2);
	out->size = to + is_quoted + 2 - out->data;
}

#define FIRST_KEY(writer, literal) put_key(writer, "" literal, sizeof(literal) - 1, true)
#define KEY(writer, literal) put_key(writer, "" literal, sizeof(literal) - 1, false)
#define PUT_MEMBER(writer, key, number) (KEY(writer, key), put_unsigned((writer)->out, number))

static inline void put_node_key(Writer *writer, const Node *node, bool first)
{
	put_key(writer, writer->tables->words + (node->name & 0xffffff), node->name >> 24, first);
}

static inline u64 number_of(const Node *node, Bytes parent)
{
	u64 value = number_at(parent, node->offset, node->size);
	u32 bits = node->bits ? node->bits : 8 * node->size;
	size_t to_upper = node->options & SPLIT ? 8 : CAPABILITY_STRUCT_SIZE;

	if (node->options & (SPLIT | HALVES))
		return (u32)value | number_at(parent, node->offset + to_upper, 4) << 32;
	if (node->bits)
		value >>= node->detail;
	if (node->kind == NODE_SIGNED || node->kind == NODE_FD)
		return (s64)(value << (64 - bits)) >> (64 - bits);
	return value << (64 - bits) >> (64 - bits);
}

static inline bool is_omitted(const Node *node, Bytes parent)
{
	return node->options & OMIT_ZERO && node->kind <= NODE_POINTER && !number_of(node, parent);
}

static inline bool next_piece(Bytes from, Piece *piece)
{
	struct capture capture;

	if (from.size < sizeof(capture))
		return false;
	memcpy(&capture, from.data, sizeof(capture));
	if (capture.size > from.size - sizeof(capture) || capture.step >= MAX_STEPS)
		return false;
	*piece = (Piece){slice(from, sizeof(capture), capture.size), capture.step, capture.state,
			 capture.total,
			 slice(from, sizeof(capture) + padded(capture.size), from.size)};
	return true;
}

static inline Bytes captures_of(const Writer *writer, u32 step)
{
	return writer->step_set >> step & 1 ? writer->steps[step] : (Bytes){0};
}

/* trace.c puts rows together from these. */

#define LABEL_MAX 72

typedef struct Thread {
	struct Thread *next;
	u32 key, pid, tid;
	char comm[COMM_SIZE];
	char label[LABEL_MAX]; /* `comm/tid `, as each line of text has it; empty until it is needed */
	size_t label_size;
	Bytes entry; /* of the call that it is in, if any */
	PyObject *entry_owner; /* the record that holds those bytes */
	u64 entered_at; /* the time of its last entry, even if that call has ended */
	bool was_found; /* that entry was found in the thread, which is yet to send it */
	bool announced; /* that call has been shown as unfinished */
	PyObject *stack; /* its stack, written out */
	PyObject *augmented[2]; /* the last two payloads from a user's augmenter, older first */
} Thread;

/* How a call ended. WAITING: it has not, and is shown meanwhile. */
typedef enum { RETURNED, NEVER_RETURNED, RESULT_LOST, UNFINISHED, WAITING } Ending;

typedef struct {
	Tables tables;
	Style style;
	bool utf8, colour, with_timeline;
	u64 origin; /* times in text count from here */
	Out rows, timeline, scratch;
} Printer;

#define NO_DURATION (~0ull)

static inline Writer writer_for(Printer *printer, Out *out, Style style)
{
	return (Writer){&printer->tables, out, style, printer->utf8,
			printer->colour && style == STYLE_TEXT};
}

/* trace_calls.c */
void print_call(Printer *printer, Thread *thread, Ending ending, Bytes exit, u64 time);

/* trace_rows.c */
void write_line_head(Writer *writer, u64 origin, Thread *thread, u64 time, u64 duration);
void write_row_head(Writer *writer, const Thread *thread, u64 time);
Writer begin_event(Printer *printer, const char *phase, const Thread *thread, u64 time);
void print_signal(Printer *printer, Thread *thread, const struct signal_record *record);
void print_gone(Printer *printer, Thread *thread, const struct header *record);
void print_thread(Printer *printer, const Thread *thread);
void print_lost(Printer *printer, u32 count, u64 time);

/* The entry that an exit's record brings with it, if any. */
static inline Bytes held_entry(Bytes exit)
{
	return slice(exit, sizeof(struct exit_record),
		     number_at(exit, offsetof(struct header, number), 4));
}

static inline Bytes exit_captures(Bytes exit)
{
	return slice(exit, sizeof(struct exit_record) + held_entry(exit).size, exit.size);
}
