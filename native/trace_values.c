/* Writes one argument or result, as text or as JSON, by walking its description. */
#include "trace.h"

static void write_data(Writer *writer, const Node *node, Bytes bytes, bool cut);

/* What a step copied at the exit replaces what it copied at the entry. */
void index_captures(Writer *writer, Bytes captures)
{
	u32 previous = NO_STEP;

	for (Piece piece; next_piece(captures, &piece); captures = piece.rest) {
		if (piece.step != previous)
			writer->steps[piece.step] = captures;
		writer->step_set |= 1 << piece.step;
		previous = piece.step;
	}
}

void write_string(Writer *writer, Bytes bytes)
{
	if (is_json(writer)) {
		put_json_string(writer->out, bytes);
		return;
	}
	paint(writer, GREEN);
	PUT(writer->out, "\"");
	put_escaped(writer->out, bytes, writer->utf8);
	PUT(writer->out, "\"");
	paint(writer, PLAIN);
}

static void write_buffer(Writer *writer, Bytes bytes)
{
	if (writer->style != STYLE_PYTHON) {
		write_string(writer, bytes);
		return;
	}
	PUT(writer->out, "{\"\": \"");
	put_hex_bytes(writer->out, bytes);
	PUT(writer->out, "\"}");
}

static void mark_cut(Writer *writer, bool after_comma)
{
	writer->truncated = true;
	if (after_comma)
		PUT_BY_STYLE(writer, ", ", "");
	PUT_BY_STYLE(writer, "...", "");
}

static void write_unreadable(Writer *writer)
{
	writer->unreadable = true;
	PUT_BY_STYLE(writer, "<unreadable>", "null");
}

static void separate(Writer *writer, size_t *written)
{
	if ((*written)++)
		PUT(writer->out, ", ");
}

static void close_list(Writer *writer, size_t written, bool cut)
{
	if (cut)
		mark_cut(writer, written);
	PUT(writer->out, "]");
}

/* Members beyond the end are left out: callers pass older, shorter versions of some structs. */
static void write_struct(Writer *writer, const Node *node, Bytes bytes)
{
	const Node *member = writer->tables->nodes + node->first, *end = member + node->count;
	size_t written = 0;

	PUT(writer->out, "{");
	for (; member < end; member++) {
		if ((size_t)member->offset + member->size > bytes.size ||
		    (!is_json(writer) && is_omitted(member, bytes)))
			continue;
		put_node_key(writer, member, !written++);
		write_value(writer, member, bytes);
	}
	PUT(writer->out, "}");
}

static void write_array(Writer *writer, const Node *node, Bytes bytes, bool cut)
{
	const Node *item = &writer->tables->nodes[node->first];
	size_t written = 0;

	PUT(writer->out, "[");
	for (size_t at = 0; item->size && at + item->size <= bytes.size; at += item->size) {
		separate(writer, &written);
		write_value(writer, item, slice(bytes, at, item->size));
	}
	close_list(writer, written, cut);
}

static void write_bitset(Writer *writer, const Node *node, Bytes bytes, bool cut)
{
	size_t written = 0, set = 0;

	/* A set that holds most signals is clearer as those that it lacks. */
	for (size_t at = 0; node->count && !is_json(writer) && at < bytes.size; at++)
		set += __builtin_popcount(bytes.data[at]);
	bool inverted = set > 6 * bytes.size;

	if (inverted)
		PUT(writer->out, "~");
	PUT(writer->out, "[");
	for (size_t bit = 0; bit < 8 * bytes.size; bit++) {
		if ((bytes.data[bit / 8] >> bit % 8 & 1) == inverted)
			continue;
		separate(writer, &written);
		write_name_or_number(writer, node, bit + node->detail);
	}
	close_list(writer, written, cut);
}

/* In each layout, the 16-bit length of a record lies at the even offset just before its name. */
static void write_dirents(Writer *writer, const Node *node, Bytes bytes, bool cut)
{
	size_t written = 0, length;

	PUT(writer->out, "[");
	while ((length = number_at(bytes, (node->detail & ~1u) - 2, 2)) > node->detail &&
	       length <= bytes.size) {
		separate(writer, &written);
		write_string(writer, until_nul(slice(bytes, node->detail, length - node->detail)));
		bytes = slice(bytes, length, bytes.size);
	}
	close_list(writer, written, cut);
}

static void write_item(Writer *writer, u32 kind, const Piece *piece)
{
	if (piece->state != CAPTURE_OK)
		write_unreadable(writer);
	else
		write_data(writer, &(Node){.kind = kind}, piece->bytes,
			   piece->total > piece->bytes.size);
}

static void write_list(Writer *writer, const Node *node, u32 step)
{
	size_t written = 0;
	bool cut = false;
	Piece piece, data;

	PUT(writer->out, "[");
	for (Bytes rest = captures_of(writer, step); next_piece(rest, &piece) && piece.step == step;
	     rest = piece.rest) {
		bool is_iovec = node->kind == NODE_IOVECS && piece.state == CAPTURE_OK;

		cut = piece.state == CAPTURE_MORE ||
		      (is_iovec && (!next_piece(piece.rest, &data) || data.state == CAPTURE_MORE));
		if (cut)
			break;
		separate(writer, &written);
		if (!is_iovec) {
			write_item(writer, NODE_TEXT, &piece);
			continue;
		}
		PUT(writer->out, "{");
		FIRST_KEY(writer, "iov_base");
		write_item(writer, NODE_BUFFER, &data);
		PUT_MEMBER(writer, "iov_len", piece.total);
		PUT(writer->out, "}");
		piece = data;
	}
	close_list(writer, written, cut);
}

/* After `head` come each message's header, and then what its two pointers point to. */
static void write_messages(Writer *writer, const Node *node, const Piece *head)
{
	size_t written = 0;
	Piece piece;
	bool more = next_piece(head->rest, &piece);

	PUT(writer->out, "[");
	while (more && node->step >= 2 && piece.step == node->step && piece.state != CAPTURE_MORE) {
		Piece header = piece;
		Bytes rest = header.rest;

		while ((more = next_piece(rest, &piece)) &&
		       (piece.step == node->step - 2 || piece.step == node->step - 1))
			rest = piece.rest;
		writer->step_set &= ~(3u << (node->step - 2));
		index_captures(writer, slice(header.rest, 0, header.rest.size - rest.size));
		separate(writer, &written);
		if (header.state == CAPTURE_OK)
			write_value(writer, &writer->tables->nodes[node->first], header.bytes);
		else
			write_unreadable(writer);
	}
	close_list(writer, written, written < head->total || head->state == CAPTURE_MORE);
}

static void write_data(Writer *writer, const Node *node, Bytes bytes, bool cut)
{
	switch (node->kind) {
	case NODE_TEXT:
		write_string(writer, until_nul(bytes));
		if (cut && until_nul(bytes).size == bytes.size)
			mark_cut(writer, false);
		break;
	case NODE_BUFFER:
		write_buffer(writer, bytes);
		if (cut)
			mark_cut(writer, false);
		break;
	case NODE_STRUCT:
		write_struct(writer, node, bytes);
		break;
	case NODE_ARRAY:
		write_array(writer, node, bytes, cut);
		break;
	case NODE_BITSET:
		write_bitset(writer, node, bytes, cut);
		break;
	case NODE_SOCKADDR:
		write_sockaddr(writer, node, bytes);
		break;
	case NODE_DIRENTS:
		write_dirents(writer, node, bytes, cut);
		break;
	default: /* a number on its own */
		PUT_BY_STYLE(writer, "[", "");
		if (node->kind <= NODE_POINTER)
			write_value(writer, node, bytes);
		PUT_BY_STYLE(writer, "]", "");
	}
}

/* Is this a copy of what `target` describes, or did the call write nothing there? */
static bool holds(const Node *target, const Piece *piece)
{
	if (target->kind <= NODE_POINTER)
		return piece->bytes.size >= target->size;
	return piece->bytes.size || (target->kind != NODE_STRUCT && target->kind != NODE_SOCKADDR);
}

/* JSON has null here, since a program would take the address for the value. */
static void write_unfollowed(Writer *writer, u64 address)
{
	if (is_json(writer))
		PUT(writer->out, "null");
	else
		write_plain_number(writer, NODE_ADDRESS, address);
}

static void write_target(Writer *writer, const Node *target, const Piece *piece, u64 address)
{
	if (piece->state == CAPTURE_UNREADABLE)
		write_unreadable(writer);
	else if (target->kind == NODE_MESSAGES)
		write_messages(writer, target, piece);
	else if (target->kind >= NODE_STRINGS)
		write_list(writer, target, piece->step);
	else if (piece->state == CAPTURE_OK && holds(target, piece))
		write_data(writer, target, piece->bytes, piece->total > piece->bytes.size);
	else
		write_unfollowed(writer, address);
}

void write_pointer(Writer *writer, const Node *node, u64 address)
{
	const Node *target = &writer->tables->nodes[node->first];
	Piece first, later;
	bool has_first = next_piece(captures_of(writer, node->step), &first);
	bool has_later = next_piece(captures_of(writer, node->later_step), &later) && !later.state;

	if (!address || (!has_first && !has_later)) {
		write_unfollowed(writer, address);
	} else if (!has_later) {
		write_target(writer, target, &first, address);
	} else {
		if (has_first && !is_json(writer) &&
		    (first.bytes.size != later.bytes.size ||
		     memcmp(first.bytes.data, later.bytes.data, first.bytes.size))) {
			write_target(writer, target, &first, address);
			PUT(writer->out, " => ");
		}
		write_target(writer, target, &later, address);
	}
}

void write_value(Writer *writer, const Node *node, Bytes parent)
{
	if (node->kind > NODE_POINTER) {
		write_data(writer, node,
			   slice(parent, node->offset, node->size ? node->size : parent.size), false);
		return;
	}
	u64 value = number_of(node, parent);

	if (node->kind == NODE_POINTER)
		write_pointer(writer, node, value);
	else
		write_number(writer, node, value);
}

/* What a user's augmenter copied has the argument's type if that fits, and else is plain bytes. */
void write_augmented(Writer *writer, const Node *node, const Piece *piece)
{
	const Node *target = node->kind == NODE_POINTER ? &writer->tables->nodes[node->first] : NULL;
	bool is_string = until_nul(piece->bytes).size + 1 == piece->bytes.size;

	if (target && target->kind < NODE_STRINGS && holds(target, piece))
		write_data(writer, target, piece->bytes, false);
	else
		write_item(writer, is_string ? NODE_TEXT : NODE_BUFFER, piece);
}
