/* Gives each code object a key, and sends its names and its table of lines at first sight. */
#pragma once

#include "python_state.h"

#define HASHED 64 /* bytes of each text */
#define WINDOW 192 /* most texts lie so near their objects' starts, and then take one read */

/* Gives how much was read. Nothing is, from a page that is not in memory. */
static __always_inline u32 read_start(struct walk *walk, u64 object, u8 least)
{
	if (!read(walk, walk->scratch->object, WINDOW, object))
		return WINDOW;
	return read(walk, walk->scratch->object, least, object) ? 0 : least;
}

/* The address of a text's last `room` bytes. Paths differ at their ends. */
static __always_inline u64 end_of(struct text *text, u32 room)
{
	return text->data + text->size - clamp(text->size, room);
}

/* `near` bytes from `object` on have just been read. */
static __always_inline u64 hash_text(struct walk *walk, struct text *text, u64 object, u32 near)
{
	struct scratch *s = walk->scratch;
	u64 size = clamp(text->size, HASHED), at = end_of(text, HASHED) - object;
	u64 hash = mix(text->data, text->size);

	if (at > near || at + size > near) {
		read(walk, s->object, size, object + at);
		at = 0;
	}
	u64 *words = (u64 *)(s->object + clamp(at, WINDOW));
	u64 *beyond = (void *)words + clamp(size, HASHED);

#pragma unroll
	for (int index = 0; index < HASHED / 8; index++)
		beyond[index] = 0;
#pragma unroll
	for (int index = 0; index < HASHED / 8; index++)
		hash = mix(hash, words[index]);
	return hash;
}

/* Find a str's characters, and give their hash. */
static __always_inline u64 locate_str(struct walk *walk, struct text *text, u64 object)
{
	struct scratch *s = walk->scratch;
	struct layout *l = &s->layout;
	u32 near = read_start(walk, object, l->str_ascii_data), state = word(s, l->str_state);

	text->width = state >> (l->str_kind_shift & 31) & 7; /* a failed read has left zeros */
	text->size = word(s, l->str_length) * text->width;
	text->data = object + (state & l->str_ascii_mask ? l->str_ascii_data : l->str_compact_data);
	if (!(state & l->str_compact_mask))
		read(walk, &text->data, 8, object + l->str_data_pointer);
	return hash_text(walk, text, object, near);
}

static __always_inline u64 locate_bytes(struct walk *walk, struct text *text, u64 object)
{
	struct scratch *s = walk->scratch;
	u32 near = read_start(walk, object, s->layout.bytes_data);

	*text = (struct text){object + s->layout.bytes_data, word(s, s->layout.object_size), near > 0};
	return hash_text(walk, text, object, near);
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
	u64 name = word(s, l->code_name), file = word(s, l->code_file);
	u64 lines = word(s, l->code_line_table);

	s->first_line = word(s, l->code_first_line);
	s->first_traceable = word(s, l->code_first_traceable);
	if (!is_code_type(walk, word(s, l->object_type)))
		return 0;
	if (file != s->file_object)
		s->file_hash = locate_str(walk, &s->file, s->file_object = file);
	s->key = mix(mix(s->code, s->first_line), s->file_hash);
	s->key = mix(s->key, locate_str(walk, &s->name, name));
	s->key = mix(s->key, locate_bytes(walk, &s->lines, lines));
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
