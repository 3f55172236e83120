/* A call as a line of text, a JSON row or a timeline event. */
#include "trace.h"

#define RESULT_COLUMN 70
#define MAX_ERRNO 4095
#define FIRST_RESTART_ERRNO 512
#define SOCKADDR_MAX 128

/* One call, taken apart. */
typedef struct {
	struct enter_record entry;
	const Call *call;
	Ending ending;
	s64 ret;
	u64 duration;
} Row;

static Bytes arguments_of(const Row *row)
{
	return (Bytes){(const u8 *)row->entry.args, sizeof(row->entry.args)};
}

static u32 error_of(const Row *row)
{
	return row->ending == RETURNED && row->ret < 0 && row->ret >= -MAX_ERRNO ? -row->ret : 0;
}

/* Share out perf's entries (u32 size, s32 error, data) among the arguments in `set`. */
static void take_entries(Writer *writer, const Row *row, u32 set, Bytes entries)
{
	const Node *nodes = writer->tables->nodes, *arguments = &nodes[row->call->arguments];

	for (u32 index = 0; index < arguments->count && entries.size; index++) {
		const Node *node = &nodes[arguments->first + index];
		Bytes data = slice(entries, 8, number_at(entries, 0, 4));

		if (!(set >> index & 1))
			continue;
		if (node->kind == NODE_POINTER && nodes[node->first].kind == NODE_SOCKADDR) {
			/* perf 6.1 sends a sockaddr bare, and 6.12 after a header with a stale size. */
			u64 length = number_at(arguments_of(row), (size_t)node->offset + 8, 4);
			bool bare = entries.size == (length < SOCKADDR_MAX ? length : SOCKADDR_MAX);

			data = slice(entries, bare ? 0 : 8, length);
		}
		/* Where the user's read failed, ours may have succeeded at the exit. */
		if (data.size && number_at(arguments_of(row), node->offset, 8)) {
			writer->augmented[index] = (Piece){data, .total = data.size};
			writer->augmented_set |= 1 << index;
		}
		entries = slice(entries, 8 + data.size, entries.size);
	}
}

/* An augmenter's payload starts with the tracepoint's context, which must be this call's. */
static void take_augmented(Writer *writer, const Row *row, Bytes payload)
{
	enum { ENTER_CONTEXT = 64, EXIT_CONTEXT = 24 };

	if (payload.size < EXIT_CONTEXT || number_at(payload, 8, 8) != (u64)row->entry.header.number)
		return;
	if (payload.size >= ENTER_CONTEXT &&
	    !memcmp(payload.data + 16, row->entry.args, sizeof(row->entry.args)))
		take_entries(writer, row, row->call->augmented[0],
			     slice(payload, ENTER_CONTEXT, payload.size));
	else if (row->ending == RETURNED && number_at(payload, 16, 8) == (u64)row->ret)
		take_entries(writer, row, row->call->augmented[1],
			     slice(payload, EXIT_CONTEXT, payload.size));
}

static void write_name(Writer *writer, const Row *row)
{
	if (row->call->name) {
		put_word(writer, row->call->name);
	} else {
		PUT(writer->out, "syscall_");
		put_signed(writer->out, row->entry.header.number);
	}
}

/* Returns the set of truncated arguments, and above it from bit 8, that of unreadable ones. */
static u32 write_arguments(Writer *writer, const Row *row)
{
	const Node *arguments = &writer->tables->nodes[row->call->arguments];
	u32 flaws = 0, written = 0;

	for (u32 index = 0; index < arguments->count; index++) {
		const Node *node = &writer->tables->nodes[arguments->first + index];
		u64 value = node->kind <= NODE_POINTER ? number_of(node, arguments_of(row)) : 1;

		if (!is_json(writer) && node->options & OMIT_ZERO && !value)
			continue;
		put_node_key(writer, node, !written++);
		writer->truncated = writer->unreadable = false;
		if (writer->augmented_set >> index & 1)
			write_augmented(writer, node, &writer->augmented[index]);
		else if (node->kind < NODE_POINTER)
			write_number(writer, node, value);
		else if (node->kind == NODE_POINTER)
			write_pointer(writer, node, value);
		else
			write_value(writer, node, arguments_of(row));
		flaws |= (writer->truncated | writer->unreadable << 8) << index;
	}
	return flaws;
}

static const Name *write_error_name(Writer *writer, u32 error)
{
	const Tables *tables = writer->tables;
	const Name *name = name_of(tables, &tables->nodes[tables->errors], error);

	if (name) {
		put_word(writer, name->word);
	} else {
		PUT(writer->out, "E");
		put_unsigned(writer->out, error);
	}
	return name;
}

static void write_result(Writer *writer, const Row *row)
{
	u32 error = error_of(row);

	if (row->ending == RESULT_LOST) {
		PUT(writer->out, "? (lost)");
	} else if (row->ending != RETURNED) {
		PUT(writer->out, "?");
	} else if (error) {
		paint(writer, RED);
		/* The program never sees a request to restart. */
		if (error >= FIRST_RESTART_ERRNO && error <= FIRST_RESTART_ERRNO + 4)
			PUT(writer->out, "? ");
		else
			PUT(writer->out, "-1 ");
		const Name *name = write_error_name(writer, error);

		if (name) {
			PUT(writer->out, " (");
			put_word(writer, name->meaning);
			PUT(writer->out, ")");
		}
		paint(writer, PLAIN);
	} else {
		write_value(writer, &writer->tables->nodes[row->call->result],
			    (Bytes){(const u8 *)&row->ret, sizeof(row->ret)});
	}
}

/* `name(arguments) = result`, with the result no further left than `column`. */
static void write_call(Writer *writer, const Row *row, size_t column)
{
	paint(writer, BOLD);
	write_name(writer, row);
	paint(writer, PLAIN);
	PUT(writer->out, "(");
	write_arguments(writer, row);
	PUT(writer->out, ")");
	column += writer->invisible;
	put_spaces(writer->out, writer->out->size < column ? column - writer->out->size : 1);
	if (row->ending == UNFINISHED || row->ending == WAITING) {
		PUT(writer->out, "...");
	} else {
		PUT(writer->out, "= ");
		write_result(writer, row);
	}
}

static void write_argument_names(Writer *writer, const Row *row, const char *key, u32 set)
{
	const Node *arguments = &writer->tables->nodes[row->call->arguments];

	if (!set)
		return;
	put_key(writer, key, strlen(key), false);
	PUT(writer->out, "[");
	for (u32 index = 0; index < arguments->count; index++) {
		if (!(set >> index & 1))
			continue;
		if (set & ((1 << index) - 1))
			PUT(writer->out, ", ");
		PUT(writer->out, "\"");
		put_word(writer, writer->tables->nodes[arguments->first + index].name);
		PUT(writer->out, "\"");
	}
	PUT(writer->out, "]");
}

static void write_paths(Writer *writer, const Row *row)
{
	const Node *nodes = writer->tables->nodes, *arguments = &nodes[row->call->arguments];
	u32 written = 0;
	Piece path;

	for (u32 index = 0; index <= arguments->count; index++) {
		const Node *node =
			&nodes[index < arguments->count ? arguments->first + index : row->call->result];

		if (node->kind != NODE_FD || !next_piece(captures_of(writer, node->step), &path) ||
		    path.state)
			continue;
		if (!written)
			PUT(writer->out, ", \"paths\": {");
		put_node_key(writer, node, !written++);
		put_json_string(writer->out, path.bytes);
	}
	if (written)
		PUT(writer->out, "}");
}

/* The call's text, as a JSON string. */
static void write_quoted_call(Printer *printer, const Writer *writer, const Row *row, Out *out)
{
	Writer text = *writer;

	text.out = &printer->scratch;
	text.style = STYLE_TEXT;
	text.utf8 = true;
	text.colour = false;
	text.invisible = text.out->size = 0;
	write_call(&text, row, 0);
	put_json_string(out, (Bytes){(u8 *)text.out->data, text.out->size});
}

/* All but the closing brace. */
static void write_call_row(Printer *printer, Writer *writer, const Thread *thread, const Row *row)
{
	Out *out = writer->out;

	PUT(out, "{\"kind\": \"syscall\", \"name\": \"");
	write_name(writer, row);
	PUT(out, "\"");
	write_row_head(writer, thread, row->entry.header.time);
	KEY(writer, "duration_ns");
	if (row->duration == NO_DURATION)
		PUT(out, "null");
	else
		put_unsigned(out, row->duration);
	PUT(out, ", \"args\": {");
	u32 flaws = write_arguments(writer, row);

	PUT(out, "}, \"ret\": ");
	if (row->ending == RETURNED)
		put_signed(out, row->ret);
	else
		PUT(out, "null");
	if (error_of(row)) {
		PUT(out, ", \"errno\": \"");
		write_error_name(writer, error_of(row));
		PUT(out, "\"");
	} else {
		PUT(out, ", \"errno\": null");
	}
	KEY(writer, "text");
	write_quoted_call(printer, writer, row, out);
	write_paths(writer, row);
	write_argument_names(writer, row, "truncated", flaws & 0xff);
	write_argument_names(writer, row, "unreadable", flaws >> 8);
	write_argument_names(writer, row, "augmented", writer->augmented_set);
	if (row->ending == RESULT_LOST)
		PUT(out, ", \"result_lost\": true");
}

void print_call(Printer *printer, Thread *thread, Ending ending, Bytes exit, u64 time)
{
	Writer writer = writer_for(printer, &printer->rows, printer->style);
	Bytes entry = thread->entry, stack = bytes_of(thread->stack), steps[MAX_STEPS];
	Piece augmented[6];
	Row row;

	writer.steps = steps;
	writer.augmented = augmented;
	row.ending = ending;
	row.ret = number_at(exit, sizeof(struct header), 8);
	memcpy(&row.entry, entry.data, sizeof(row.entry));
	u64 start = row.entry.header.time, elapsed = time > start ? time - start : 0;

	row.call = &printer->tables.calls[row.entry.header.slot];
	row.duration = ending == RETURNED && !row.entry.header.late ? elapsed : NO_DURATION;
	index_captures(&writer, slice(entry, sizeof(row.entry), entry.size));
	index_captures(&writer, exit_captures(exit));
	for (int index = 0; index < 2; index++)
		if (thread->augmented[index])
			take_augmented(&writer, &row, bytes_of(thread->augmented[index]));
	if (printer->style == STYLE_TEXT && !(thread->announced && ending == UNFINISHED)) {
		size_t column = writer.out->size + RESULT_COLUMN;

		write_line_head(&writer, printer->origin, thread, start, row.duration);
		if (thread->announced)
			PUT(writer.out, " ... [continued]: ");
		write_call(&writer, &row, column);
		PUT(writer.out, "\n");
		put(writer.out, stack.data, thread->announced ? 0 : stack.size);
	} else if (printer->style > STYLE_TEXT) {
		write_call_row(printer, &writer, thread, &row);
		put(writer.out, stack.data, stack.size);
		PUT(writer.out, "}\n");
	}
	if (printer->with_timeline && ending != WAITING) {
		Writer event = begin_event(printer, "X", thread, start);

		write_name(&event, &row);
		PUT(event.out, "\", \"cat\": \"syscall\", \"dur\": ");
		put_thousandths(event.out, ending == RESULT_LOST ? 0 : elapsed, 0);
		PUT(event.out, ", \"args\": {\"call\": ");
		write_quoted_call(printer, &writer, &row, event.out);
		PUT(event.out, "}}");
	}
}
