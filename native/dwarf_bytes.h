/* Reading DWARF's numbers within bounds, and collecting results. */
#pragma once

#include "native.h"
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define BYTES(b) &(b).data, &(b).size

/* Reading beyond the end gives zeros, and leaves `at` beyond `size`. */
struct bytes {
	const uint8_t *data;
	Py_ssize_t size, at;
};

struct output {
	char *data;
	size_t size, room;
};

static inline bool overran(const struct bytes *b)
{
	return b->at > b->size;
}

static inline void skip(struct bytes *b, uint64_t count)
{
	b->at = overran(b) || count > (uint64_t)(b->size - b->at) ? b->size + 1 : b->at + (Py_ssize_t)count;
}

static inline uint64_t fixed(struct bytes *b, int size)
{
	uint64_t value = 0;

	skip(b, size);
	if (size == 4 && !overran(b)) {
		const uint8_t *p = b->data + b->at - 4;

		return p[0] | p[1] << 8 | p[2] << 16 | (uint32_t)p[3] << 24;
	}
	for (int i = 1; i <= size && !overran(b); i++)
		value = value << 8 | b->data[b->at - i];
	return value;
}

static inline uint64_t leb(struct bytes *b)
{
	uint64_t value = 0;

	if (b->at < b->size && b->data[b->at] < 128)
		return b->data[b->at++];
	for (size_t shift = 0; b->at < b->size; shift += 7) {
		uint8_t byte = b->data[b->at++];

		value |= shift < 64 ? (uint64_t)(byte & 127) << shift : 0;
		if (byte < 128)
			return value;
	}
	b->at = b->size + 1;
	return 0;
}

static inline char *extend(struct output *out, size_t size)
{
	if (out->size + size > out->room) {
		char *data = PyMem_Realloc(out->data, out->room = 2 * out->room + size + 4096);

		if (!data)
			return (char *)PyErr_NoMemory();
		out->data = data;
	}
	out->size += size;
	return out->data + out->size - size;
}
