/* Writes a number by the names of its values and flags. */
#include "trace.h"

const Name *name_of(const Tables *tables, const Node *node, u64 value)
{
	for (const Name *name = tables->names + node->first, *end = name + node->count; name < end;
	     name++)
		if ((value & name->mask) == name->value)
			return name;
	return NULL;
}

void write_signal_name(Writer *writer, u64 number)
{
	const Name *name = name_of(writer->tables, &writer->tables->nodes[writer->tables->signals],
				   number);

	PUT(writer->out, "SIG");
	if (name)
		put_word(writer, name->word);
	else
		put_unsigned(writer->out, number);
}

/* JSON always has the number. */
void write_name_or_number(Writer *writer, const Node *node, u64 value)
{
	const Name *name = is_json(writer) ? NULL : name_of(writer->tables, node, value);

	if (name)
		put_word(writer, name->word);
	else
		put_unsigned(writer->out, value);
}

void write_plain_number(Writer *writer, u32 kind, u64 value)
{
	if (kind == NODE_SIGNED || kind == NODE_FD)
		put_signed(writer->out, value);
	else if (kind == NODE_UNSIGNED || is_json(writer))
		put_unsigned(writer->out, value);
	else if (kind == NODE_OCTAL)
		put_octal(writer->out, value);
	else if (value || kind == NODE_HEX)
		put_hex(writer->out, value);
	else
		PUT(writer->out, "NULL");
}

/* Each name that applies claims its bits. What no name claims is shown as a number. */
static __attribute__((noinline))
void write_named_number(Writer *writer, const Node *node, u64 value)
{
	const Name *name = writer->tables->names + node->first, *end = name + node->count;
	u64 claimed = 0;

	for (; !is_json(writer) && name < end && ~claimed; name++) {
		if ((value & name->mask) != name->value || claimed & name->mask)
			continue;
		if (claimed)
			PUT(writer->out, "|");
		put_word(writer, name->word);
		claimed |= name->mask;
	}
	if (claimed && !(value & ~claimed))
		return;
	if (claimed)
		PUT(writer->out, "|");
	write_plain_number(writer, node->kind, value & ~claimed);
}

static void write_fd_path(Writer *writer, const Node *node)
{
	Piece path;

	if (is_json(writer) || !next_piece(captures_of(writer, node->step), &path) || path.state)
		return;
	PUT(writer->out, "<");
	put_escaped(writer->out, path.bytes, writer->utf8);
	if (path.total > path.bytes.size)
		PUT(writer->out, "...");
	PUT(writer->out, ">");
}

static __attribute__((noinline))
void write_wait_status(Writer *writer, u64 status)
{
	if (is_json(writer)) {
		put_unsigned(writer->out, status);
	} else if (status == 0xffff) {
		PUT(writer->out, "continued");
	} else if (!(status & 0x7f)) {
		PUT(writer->out, "exited with ");
		put_unsigned(writer->out, status >> 8 & 0xff);
	} else if ((status & 0xff) == 0x7f) {
		PUT(writer->out, "stopped by ");
		write_signal_name(writer, status >> 8 & 0x7f);
	} else {
		PUT(writer->out, "killed by ");
		write_signal_name(writer, status & 0x7f);
		if (status & 0x80)
			PUT(writer->out, " (core dumped)");
	}
}

void write_number(Writer *writer, const Node *node, u64 value)
{
	if (node->kind == NODE_WAIT_STATUS)
		write_wait_status(writer, value);
	else if (node->count)
		write_named_number(writer, node, value);
	else
		write_plain_number(writer, node->kind, value);
	if (node->kind == NODE_FD && writer->step_set >> node->step & 1)
		write_fd_path(writer, node);
}
