/*
 * The system call formatter. It knows no system call: bpfload/trace/tables.py compiles their
 * descriptions into the tables below. Records hold a traced program's bytes, so trust none.
 */
#pragma once

#include "native.h"
#include "trace_wire.h"
#include <stdbool.h>
#include <string.h>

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
#define STACK_STEP (MAX_STEPS - 1)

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

typedef struct {
	const u8 *data;
	size_t size;
} Bytes;

/* A capture, checked against the end of its record. */
typedef struct {
	Bytes bytes;
	u32 step, state, total;
	Bytes rest;
} Piece;

typedef struct {
	char *data;
	size_t size, capacity;
	bool failed; /* memory ran out, and something was dropped */
} Out;

/* PYTHON is JSON in which a buffer is {"": HEX}. */
typedef enum { STYLE_NONE, STYLE_TEXT, STYLE_JSON, STYLE_PYTHON } Style;

/* What is known of one call, and how to write it. */
typedef struct {
	const Tables *tables;
	Out *out;
	Style style;
	bool utf8, colour;
	size_t invisible; /* bytes written that take no room on the screen */
	Bytes steps[MAX_STEPS + 1]; /* each step's first capture, and what follows it */
	Piece augmented[6];
	u32 augmented_set;
	bool truncated, unreadable; /* set when such a value is written */
} Writer;

#define BOLD "\33[1m"
#define DIM "\33[2m"
#define RED "\33[31m"
#define GREEN "\33[32m"
#define YELLOW "\33[33m"
#define PLAIN "\33[m"

/* trace_text.c */
bool out_grow(Out *out, size_t more);
void put_unsigned(Out *out, u64 value);
void put_signed(Out *out, s64 value);
void put_hex(Out *out, u64 value);
void put_octal(Out *out, u64 value);
void put_thousandths(Out *out, u64 value, size_t width);
void put_spaces(Out *out, size_t count);
void put_escaped(Out *out, Bytes bytes, bool utf8);
void put_json_string(Out *out, Bytes bytes);
void put_hex_bytes(Out *out, Bytes bytes);

/* trace_tables.c */
int read_tables(Tables *tables, PyObject *tuple);

/* trace_numbers.c */
const Name *name_of(const Tables *tables, const Node *node, u64 value);
u64 number_of(const Node *node, Bytes parent);
bool is_omitted(const Node *node, Bytes parent);
void write_plain_number(Writer *writer, u32 kind, u64 value);
void write_number(Writer *writer, const Node *node, u64 value);
void write_name_or_number(Writer *writer, const Node *node, u64 value);
void write_signal_name(Writer *writer, u64 number);

/* trace_values.c */
bool next_piece(Bytes from, Piece *piece);
void index_captures(Writer *writer, Bytes captures);
void write_string(Writer *writer, Bytes bytes);
void write_value(Writer *writer, const Node *node, Bytes parent);
void write_augmented(Writer *writer, const Node *node, const Piece *piece);

/* trace_sockaddr.c */
void write_sockaddr(Writer *writer, const Node *node, Bytes bytes);

static inline void put(Out *out, const void *data, size_t size)
{
	if (size && (out->capacity - out->size >= size || out_grow(out, size))) {
		memcpy(out->data + out->size, data, size);
		out->size += size;
	}
}

#define PUT(out, literal) put(out, "" literal, sizeof(literal) - 1)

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
static inline void put_key(Writer *writer, const char *name, size_t size, bool first)
{
	if (!first)
		PUT(writer->out, ", ");
	PUT_BY_STYLE(writer, "", "\"");
	put(writer->out, name, size);
	PUT_BY_STYLE(writer, ": ", "\": ");
}

#define FIRST_KEY(writer, literal) put_key(writer, "" literal, sizeof(literal) - 1, true)
#define KEY(writer, literal) put_key(writer, "" literal, sizeof(literal) - 1, false)
#define PUT_MEMBER(writer, key, number) (KEY(writer, key), put_unsigned((writer)->out, number))

static inline void put_node_key(Writer *writer, const Node *node, bool first)
{
	put_key(writer, writer->tables->words + (node->name & 0xffffff), node->name >> 24, first);
}

/* At most `size` bytes from `offset` on. */
static inline Bytes slice(Bytes bytes, size_t offset, size_t size)
{
	if (offset >= bytes.size)
		return (Bytes){bytes.data, 0};
	return (Bytes){bytes.data + offset, size < bytes.size - offset ? size : bytes.size - offset};
}

static inline Bytes until_nul(Bytes bytes)
{
	const u8 *end = bytes.size ? memchr(bytes.data, 0, bytes.size) : NULL;

	return (Bytes){bytes.data, end ? (size_t)(end - bytes.data) : bytes.size};
}

/* A little-endian number. Bytes beyond the end count as zero. */
static inline u64 number_at(Bytes bytes, size_t offset, size_t size)
{
	Bytes part = slice(bytes, offset, size < 8 ? size : 8);
	u64 value = 0;

	if (part.size == 8)
		memcpy(&value, part.data, 8);
	else if (part.size == 4)
		memcpy(&value, part.data, 4);
	else if (part.size)
		memcpy(&value, part.data, part.size);
	return value;
}

/* trace.c puts rows together from these. */

typedef struct Thread {
	struct Thread *next;
	u32 key, pid, tid;
	char comm[COMM_SIZE];
	PyObject *entry; /* the record of the call that it is in */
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

/* trace_calls.c */
void print_call(Printer *printer, const Thread *thread, Ending ending, Bytes exit, u64 time);

/* trace_rows.c */
Writer writer_for(Printer *printer, Out *out, Style style);
void write_line_head(Writer *writer, u64 origin, const Thread *thread, u64 time, u64 duration);
void write_row_head(Writer *writer, const Thread *thread, u64 time);
Writer begin_event(Printer *printer, const char *phase, const Thread *thread, u64 time);
void print_signal(Printer *printer, const Thread *thread, const struct signal_record *record);
void print_gone(Printer *printer, const Thread *thread, const struct header *record);
void print_thread(Printer *printer, const Thread *thread);
void print_lost(Printer *printer, u32 count, u64 time);

static inline Bytes bytes_of(PyObject *object)
{
	char *data = NULL;
	Py_ssize_t size = 0;

	if (object)
		PyBytes_AsStringAndSize(object, &data, &size);
	return (Bytes){(const u8 *)data, size};
}
