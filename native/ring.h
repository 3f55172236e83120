/* What the reader of a ring shares with the thread that relays its records to a spool. */
#pragma once

#include "native.h"
#include <stdint.h>
#include <string.h>

#define BPF_HEADER 8
#define BPF_BUSY (1u << 31)
#define BPF_DISCARDED (1u << 30)
#define SPOOL_CHUNK (1ul << 20) /* a spool frees its memory in pieces of this size */

#define acquire(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define release(pointer, value) __atomic_store_n(pointer, value, __ATOMIC_RELEASE)

typedef struct {
	PyObject_HEAD
	struct {
		char *start;
		size_t size;
	} mapped[2];
	uint64_t *head, *tail;
	const char *data; /* NULL once closed */
	size_t size;
	int is_perf;
	int is_spool; /* in our own memory, and filled from one of the kernel's */
	char is_moving; /* a lock, held while the tail moves */
	unsigned generation;
	unsigned long long lost;
	Py_ssize_t shortest, longest;
} Ring;

/* One record: where its payload starts (-1: it has none) and how far it is to the next. */
typedef struct {
	int64_t start;
	size_t size, step;
	uint64_t time;
} Span;

enum { FOUND, NOT_READY, DAMAGED };

/* ring.c. It raises an exception where it gives 0. */
int ring_positions(Ring *ring, uint64_t *tail, uint64_t *head);

/* ring_relay.c */
int can_move(Ring *ring, Ring *spool);
PyObject *ring_relay(Ring *ring, PyObject *args);

static inline void copy_out(const Ring *ring, void *to, uint64_t position, size_t size)
{
	size_t at = position & (ring->size - 1), first = ring->size - at;

	if (size <= first) {
		memcpy(to, ring->data + at, size);
	} else {
		memcpy(to, ring->data + at, first);
		memcpy((char *)to + first, ring->data, size - first);
	}
}

static inline int next_bpf(Ring *ring, uint64_t tail, size_t available, Span *span)
{
	size_t at = tail & (ring->size - 1);
	uint32_t header = acquire((const uint32_t *)(ring->data + at));

	if (header & BPF_BUSY)
		return NOT_READY;
	span->size = header & ~BPF_DISCARDED;
	span->start = header & BPF_DISCARDED ? -1 : (int64_t)(at + BPF_HEADER);
	span->step = (BPF_HEADER + span->size + 7) & ~(size_t)7;
	return span->step <= available ? FOUND : DAMAGED;
}
