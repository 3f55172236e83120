/* Gives each code object a key, and sends its names and its table of lines at first sight. */
#pragma once

#include "python_state.h"

#define HASHED 64 /* bytes of each text */

static __always_inline void locate_str(struct walk *walk, struct text *text)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;

	if (read(walk, s->object, l->str_ascii_data, text->data))
		return; /* it is on a page that is not in memory, and keeps the width 0 */
	u32 state = word(s, l->str_state);

	text->width = state >> (l->str_kind_shift & 31) & 7;
	text->size = word(s, l->str_length) * text->width;
	if (state & l->str_compact_mask)
		text->data += state & l->str_ascii_mask ? l->str_ascii_data : l->str_compact_data;
	else
		read(walk, &text->data, 8, text->data + l->str_data_pointer);
}

static __always_inline void locate_bytes(struct walk *walk, struct text *text)
{
	struct scratch *s = walk->scratch;

	if (read(walk, &text->size, 4, text->data + s->layout.object_size))
		return;
	text->width = 1;
	text->data += s->layout.bytes_data;
}

/* The address of a text's last `room` bytes. Paths differ at their ends. */
static __always_inline u64 end_of(struct text *text, u32 room)
{
	return text->data + text->size - clamp(text->size, room);
}

static __always_inline void hash_text(struct walk *walk, struct text *text, u64 from)
{
	struct scratch *s = walk->scratch;

	__builtin_memset(s->words, 0, HASHED);
	read(walk, s->words, clamp(text->size, HASHED), from);
	u64 key = mix(mix(s->key, text->data), text->size);

#pragma unroll
	for (int index = 0; index < HASHED / 8; index++)
		key = mix(key, s->words[index]);
	s->key = key;
}

static __always_inline int send_code(struct walk *walk, const u32 room)
{
	struct scratch *s = walk->scratch;
	struct code *code = bpf_ringbuf_reserve(&python_news, sizeof(*code) + room, 0);

	if (!code)
		return 0;
	code->kind = CODE;
	code->first_line = s->first_line;
	code->key = s->key;
	code->name = s->name;
	code->file = s->file;
	code->lines = s->lines;
	if (read(walk, code->name_bytes, clamp(s->name.size, NAME_ROOM), s->name.data))
		code->name.width = 0;
	u64 from = end_of(&s->file, FILE_ROOM);

	if (read(walk, code->file_bytes, clamp(s->file.size, FILE_ROOM), from))
		code->file.width = 0;
	if (read(walk, code->line_bytes, clamp(s->lines.size, room), s->lines.data))
		code->lines.width = 0;
	bpf_ringbuf_submit(code, NO_WAKEUP);
	return 1;
}

/* The first code object shows whether the layout is right, and the others must have its type. */
static __always_inline int is_code_type(struct walk *walk, u64 type)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;

	if (s->code_type)
		return type == s->code_type;
	if (read(walk, s->object, clamp(l->type_dealloc + 8, 256), type) ||
	    word(s, l->type_basic_size) != l->code_size)
		return 0;
	s->code_type = type;
	s->stack.interpreter = word(s, l->type_dealloc);
	return 1;
}

/* A freed object's address is soon another's, as are its texts'. So their bytes count too. */
static __always_inline int identify_code(struct walk *walk, u64 address)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;

	if (address == s->code)
		return address != 0;
	s->code = address;
	if (read(walk, s->object, l->code_size, address))
		return 0;
	s->name = (struct text){word(s, l->code_name)};
	s->file = (struct text){word(s, l->code_file)};
	s->lines = (struct text){word(s, l->code_line_table)};
	s->first_line = word(s, l->code_first_line);
	s->first_traceable = word(s, l->code_first_traceable);
	if (!is_code_type(walk, word(s, l->object_type)))
		return 0;
	locate_str(walk, &s->name);
	locate_str(walk, &s->file);
	locate_bytes(walk, &s->lines);
	s->key = mix(s->code, s->first_line);
	hash_text(walk, &s->name, s->name.data);
	hash_text(walk, &s->file, end_of(&s->file, HASHED));
	hash_text(walk, &s->lines, s->lines.data);
	if (is_known(s->key))
		return 1;
	/* The size of a reservation must be a constant. */
	if (s->lines.size <= 512  ? send_code(walk, 512) :
	    s->lines.size <= 8192 ? send_code(walk, 8192) :
				    send_code(walk, LINES_ROOM)) {
		mark_known(s->key);
		return 1;
	}
	s->has_lost = 1;
	return 0;
}
