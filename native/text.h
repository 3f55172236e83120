/* Bytes that are read within their bounds, and text that grows as it is written. */
#pragma once

#include "native.h"
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;

typedef struct {
	const u8 *data;
	size_t size;
} Bytes;

typedef struct {
	char *data;
	size_t size, capacity;
	bool failed; /* memory ran out, and something was dropped */
} Out;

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

static inline bool has_room(Out *out, size_t size)
{
	return __builtin_expect(out->capacity - out->size >= size, 1) || out_grow(out, size);
}

/* Most pieces are a few bytes long, and a call of memcpy would cost more than they do. */
static inline void copy_short(char *to, const char *from, size_t size)
{
	if (__builtin_constant_p(size) || size > 16) {
		memcpy(to, from, size);
	} else if (size >= 8) {
		memcpy(to, from, 8);
		memcpy(to + size - 8, from + size - 8, 8);
	} else if (size >= 4) {
		memcpy(to, from, 4);
		memcpy(to + size - 4, from + size - 4, 4);
	} else {
		to[0] = from[0], to[size / 2] = from[size / 2], to[size - 1] = from[size - 1];
	}
}

static inline __attribute__((always_inline)) void put(Out *out, const void *data, size_t size)
{
	if (size && has_room(out, size)) {
		char *to = out->data + out->size;

		out->size += size;
		copy_short(to, data, size);
	}
}

#define PUT(out, literal) put(out, "" literal, sizeof(literal) - 1)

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
	u32 half;

	if (part.size == 8)
		memcpy(&value, part.data, 8);
	else if (part.size == 4) /* reading 8 bytes where 4 were just written would stall the CPU */
		memcpy(&half, part.data, 4), value = half;
	else
		for (size_t at = 0; at < part.size; at++)
			value |= (u64)part.data[at] << 8 * at;
	return value;
}

static inline Bytes bytes_of(PyObject *object)
{
	char *data = NULL;
	Py_ssize_t size = 0;

	if (object)
		PyBytes_AsStringAndSize(object, &data, &size);
	return (Bytes){(const u8 *)data, size};
}
