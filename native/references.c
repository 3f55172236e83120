/* Marks each address in a program's code to which anything in the file may lead.
 *
 * It decodes nothing: whatever bytes look like a reference count as one. So it marks too much, but
 * never too little, and it is quick. Many bytes look like x86's short jumps, so their targets are
 * marked apart, for the caller to look into.
 */
#include "native.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A table ends where the next object starts. But code may also load an address some way before an
 * array, to index it from 'a', say, and that may lie in the table. */
#define ENTRIES_PAST_NEXT_OBJECT 128
#define BATCH 4096

struct segment {
	unsigned long long address, size;
	const uint8_t *bytes;
	int is_code;
};

struct bits {
	uint64_t start, size;
	uint8_t *bytes;
};

struct scan {
	struct bits reached, taken; /* in the code: all references, and addresses that code loads */
	struct bits near;           /* and the targets of short jumps */
	struct bits objects;        /* in the whole image: addresses that code loads */
	int is_fixed;
};

static inline int holds(const struct bits *bits, uint64_t address)
{
	return address - bits->start < bits->size;
}

static inline void mark(struct bits *bits, uint64_t address)
{
	if (holds(bits, address))
		bits->bytes[(address - bits->start) >> 3] |= 1 << ((address - bits->start) & 7);
}

static inline int is_marked(const struct bits *bits, uint64_t address)
{
	uint64_t at = address - bits->start;

	return holds(bits, address) && bits->bytes[at >> 3] >> (at & 7) & 1;
}

static inline int64_t int32_at(const uint8_t *bytes)
{
	int32_t value;

	memcpy(&value, bytes, sizeof(value));
	return value;
}

static inline int64_t field(uint32_t word, int shift, int bits)
{
	return (int64_t)((uint64_t)word << (64 - shift - bits)) >> (64 - bits);
}

static void take(struct scan *scan, uint64_t address)
{
	mark(&scan->reached, address);
	mark(&scan->taken, address);
	mark(&scan->objects, address);
}

/* What two bytes make of the 32-bit number that follows them. The last is a flag. */
enum { NOTHING, JUMP, RELATIVE_ADDRESS, ADDRESS, ALSO_SHORT_JUMP };

static uint8_t meaning(int first, int second, int is_fixed)
{
	if (first == 0x8d && (second & 0xc7) == 0x05)
		return RELATIVE_ADDRESS;
	if (second == 0xe8 || second == 0xe9 || (first == 0x0f && second >> 4 == 8))
		return JUMP;
	if (first == 0xc7 && second == 0xf8) /* xbegin */
		return JUMP;
	if (is_fixed && (second >> 3 == 0xb8 >> 3 || second == 0x05 || second == 0x68))
		return ADDRESS; /* mov, add and push */
	if (is_fixed && (first == 0xc7 || first == 0x81 || first == 0x8d))
		return ADDRESS;
	return NOTHING;
}

/* A branch on each byte would often be mispredicted, so the places are collected without one. */
static void scan_x86(struct scan *scan, const struct segment *segment, const uint8_t *meanings)
{
	for (uint64_t start = 0; start + 2 <= segment->size; start += BATCH) {
		uint64_t left = segment->size - 1 - start;
		const uint8_t *code = segment->bytes + start;
		uint16_t places[BATCH];
		size_t count = 0;

		for (size_t at = 0, end = left < BATCH ? left : BATCH; at < end; at++) {
			places[count] = at;
			count += meanings[code[at] | code[at + 1] << 8] != NOTHING;
		}
		for (size_t i = 0; i < count; i++) {
			const uint8_t *found = code + places[i];
			uint8_t kind = meanings[found[0] | found[1] << 8];
			uint64_t at = start + places[i], here = segment->address + at;

			if (kind & ALSO_SHORT_JUMP)
				mark(&scan->near, here + 2 + (int8_t)found[1]);
			kind &= ~ALSO_SHORT_JUMP;
			if (kind == NOTHING || at + 6 > segment->size)
				continue;
			if (kind == JUMP)
				mark(&scan->reached, here + 6 + int32_at(found + 2));
			else
				take(scan, (kind == ADDRESS ? 0 : here + 6) + int32_at(found + 2));
		}
	}
}

static void scan_arm64(struct scan *scan, const struct segment *segment)
{
	for (uint64_t at = -segment->address & 3; at + 4 <= segment->size; at += 4) {
		uint32_t word = int32_at(segment->bytes + at);
		uint64_t here = segment->address + at;

		if ((word & 0x7c000000) == 0x14000000) /* b, bl */
			mark(&scan->reached, here + 4 * field(word, 0, 26));
		else if (word >> 24 == 0x54 || (word & 0x7e000000) == 0x34000000) /* b.cond, cbz */
			mark(&scan->reached, here + 4 * field(word, 5, 19));
		else if ((word & 0x7e000000) == 0x36000000) /* tbz */
			mark(&scan->reached, here + 4 * field(word, 5, 14));
		else if ((word & 0x9f000000) == 0x10000000) /* adr */
			take(scan, here + 4 * field(word, 5, 19) + (word >> 29 & 3));
	}
}

/* Pointers, and with them the addends of relocations and the values of exported symbols. */
static void scan_pointers(struct scan *scan, const struct segment *segment)
{
	for (uint64_t at = -segment->address & 7; at + 8 <= segment->size; at += 8) {
		uint64_t pointer;

		memcpy(&pointer, segment->bytes + at, sizeof(pointer));
		mark(&scan->reached, pointer);
	}
}

/* In position-independent code, a switch loads its table, whose entries count from there. */
static void scan_tables(struct scan *scan, const struct segment *segment)
{
	for (uint64_t start = -segment->address & 3; start < segment->size; start += 4) {
		uint64_t table = segment->address + start, end = segment->size;

		if (!is_marked(&scan->objects, table))
			continue;
		for (uint64_t at = start; at + 4 <= end; at += 4) {
			int64_t entry = int32_at(segment->bytes + at);
			uint64_t limit = at + 4 * ENTRIES_PAST_NEXT_OBJECT;

			/* The large code model has wide entries, whose upper halves are -1. */
			if (entry != -1 && !holds(&scan->reached, table + entry))
				break;
			if (at > start && limit < end && is_marked(&scan->objects, segment->address + at))
				end = limit;
			mark(&scan->reached, table + entry);
		}
	}
}

static void scan_all(struct scan *scan, const struct segment *segments, size_t count, int is_x86)
{
	uint8_t meanings[1 << 16];

	for (int pair = 0; is_x86 && pair < 1 << 16; pair++) {
		int first = pair & 0xff;

		meanings[pair] = meaning(first, pair >> 8, scan->is_fixed);
		if (first >> 4 == 7 || first >> 2 == 0xe0 >> 2 || first == 0xeb)
			meanings[pair] |= ALSO_SHORT_JUMP;
	}
	for (size_t i = 0; i < count; i++) {
		if (segments[i].is_code && is_x86)
			scan_x86(scan, &segments[i], meanings);
		else if (segments[i].is_code)
			scan_arm64(scan, &segments[i]);
	}
	for (size_t i = 0; i < count; i++) {
		scan_pointers(scan, &segments[i]);
		if (is_x86)
			scan_tables(scan, &segments[i]);
	}
}

static int read_segments(PyObject *tuple, struct segment *segments)
{
	for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
		struct segment *each = &segments[i];
		Py_ssize_t size;

		if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "Ky#p", &each->address, &each->bytes,
				      &size, &each->is_code))
			return 0;
		each->size = size;
	}
	return 1;
}

static PyObject *find_references(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned long long start, size, image_start, image_size;
	PyObject *tuple, *result = NULL;
	struct scan scan = {0};
	int is_x86;

	if (!PyArg_ParseTuple(args, "O!(KK)(KK)pp", &PyTuple_Type, &tuple, &start, &size,
			      &image_start, &image_size, &is_x86, &scan.is_fixed))
		return NULL;
	Py_ssize_t count = PyTuple_Size(tuple), length = size / 8 + 1;
	struct segment *segments = calloc(count + 1, sizeof(*segments));

	scan.reached = (struct bits){start, size, calloc(length, 1)};
	scan.taken = (struct bits){start, size, calloc(length, 1)};
	scan.near = (struct bits){start, size, calloc(length, 1)};
	scan.objects = (struct bits){image_start, image_size, calloc(image_size / 8 + 1, 1)};
	if (!(segments && scan.reached.bytes && scan.taken.bytes && scan.near.bytes &&
	      scan.objects.bytes)) {
		PyErr_NoMemory();
	} else if (read_segments(tuple, segments)) {
		scan_all(&scan, segments, count, is_x86);
		result = Py_BuildValue("y#y#y#", scan.reached.bytes, length, scan.taken.bytes, length,
				       scan.near.bytes, length);
	}
	free(segments);
	free(scan.reached.bytes);
	free(scan.taken.bytes);
	free(scan.near.bytes);
	free(scan.objects.bytes);
	return result;
}

NATIVE_FUNCTIONS({"find_references", find_references, METH_VARARGS,
		  "Give three bitmaps of the code: what is reached, what is taken, and what is near."});
