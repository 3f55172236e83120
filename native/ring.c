/*
 * Reads the kernel's two kinds of ring. Positions are loaded with acquire and stored with release
 * ordering, which Python cannot express and arm64 needs.
 */
#include "ring.h"
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <structmember.h>
#include <sys/mman.h>
#include <unistd.h>

#define SAMPLE_HEADER 20 /* perf_event_header, time and size */

/* Where records go. With a list, each is padded with zeros to at least `size`; else to exactly. */
typedef struct {
	Py_ssize_t limit;
	size_t size;
	PyObject *list;
	char *packed;
	uint64_t *times; /* if set, it receives each record's time, and none after `until` is taken */
	uint64_t until;
} Sink;

/* A forked child does not inherit the mappings, and may come to use their addresses otherwise. */
static unsigned generation;

static void after_fork(void)
{
	generation++;
}

/* Samples are taken to hold PERF_SAMPLE_TIME and PERF_SAMPLE_RAW. */
static int next_perf(Ring *ring, uint64_t tail, size_t available, Span *span)
{
	struct perf_event_header header;
	uint32_t raw_size;
	uint64_t id_and_count[2];

	copy_out(ring, &header, tail, sizeof(header));
	if (header.size < sizeof(header) || header.size % 8 || header.size > available)
		return DAMAGED;
	*span = (Span){.start = -1, .step = header.size};
	if (header.type == PERF_RECORD_SAMPLE) {
		copy_out(ring, &span->time, tail + sizeof(header), sizeof(span->time));
		copy_out(ring, &raw_size, tail + SAMPLE_HEADER - sizeof(raw_size), sizeof(raw_size));
		if (SAMPLE_HEADER + (size_t)raw_size > header.size)
			return DAMAGED;
		span->start = (tail & (ring->size - 1)) + SAMPLE_HEADER;
		span->size = raw_size;
	} else if (header.type == PERF_RECORD_LOST) {
		if (header.size < sizeof(header) + sizeof(id_and_count))
			return DAMAGED;
		copy_out(ring, id_and_count, tail + sizeof(header), sizeof(id_and_count));
		ring->lost += id_and_count[1];
	}
	return FOUND;
}

static PyObject *damaged(uint64_t position)
{
	return PyErr_Format(PyExc_ValueError, "the record at position %llu is damaged",
			    (unsigned long long)position);
}

int ring_positions(Ring *ring, uint64_t *tail, uint64_t *head)
{
	if (!ring->data || ring->generation != generation) {
		PyErr_SetString(PyExc_ValueError, ring->data ? "this process was forked from the ring's owner"
							     : "the ring is closed");
		return 0;
	}
	/* A relay may move the tail meanwhile, and the head is then no longer within a lap of it. */
	do {
		*tail = acquire(ring->tail);
		*head = acquire(ring->head);
	} while (*tail != acquire(ring->tail));
	if (*head - *tail <= ring->size && *tail % 8 == 0)
		return 1;
	damaged(*tail);
	return 0;
}

static void fill(const Ring *ring, char *to, size_t room, const Span *span)
{
	size_t size = span->size < room ? span->size : room;

	copy_out(ring, to, span->start, size);
	if (size < room)
		memset(to + size, 0, room - size);
}

static int deliver(const Ring *ring, const Span *span, const Sink *sink, Py_ssize_t index)
{
	if (sink->times)
		sink->times[index] = span->time;
	if (!sink->list) {
		fill(ring, sink->packed + index * sink->size, sink->size, span);
		return 0;
	}
	size_t room = span->size > sink->size ? span->size : sink->size;
	PyObject *item = PyBytes_FromStringAndSize(NULL, room);

	if (!item)
		return -1;
	fill(ring, PyBytes_AsString(item), room, span);
	int status = PyList_Append(sink->list, item);

	Py_DECREF(item);
	return status;
}

/* Give back the pieces that the reader has just left. */
static void free_read(const Ring *ring, uint64_t from, uint64_t to)
{
	for (from &= ~(SPOOL_CHUNK - 1); from + SPOOL_CHUNK <= to; from += SPOOL_CHUNK)
		madvise((char *)ring->data + (from & (ring->size - 1)), SPOOL_CHUNK, MADV_DONTNEED);
}

/* Move the tail, unless a relay has done so: the kernel may then have overwritten what was read. */
static int advance(Ring *ring, uint64_t from, uint64_t to)
{
	while (__atomic_test_and_set(&ring->is_moving, __ATOMIC_ACQUIRE))
		sched_yield();
	int is_ours = *ring->tail == from;

	if (is_ours)
		release(ring->tail, to);
	__atomic_clear(&ring->is_moving, __ATOMIC_RELEASE);
	/* The producer wakes us only if it sees that we have caught up. */
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	return is_ours;
}

/*
 * Returns how many records went into the sink, or -1. Those in a spool are older, and come first.
 * The relay never waits for us, since we may lose our CPU at any point.
 */
static Py_ssize_t consume(Ring *ring, const Sink *sink, Ring *spool)
{
	uint64_t tail, head;
	Py_ssize_t count = 0, shortest = ring->shortest, longest = ring->longest;
	int state = FOUND;
	Span span = {0};

	if (!ring_positions(ring, &tail, &head))
		return -1;
	if (spool && acquire(spool->head) != *spool->tail)
		return consume(spool, sink, NULL);
	uint64_t start = tail;

	for (; tail != head && count < sink->limit; tail += span.step) {
		state = (ring->is_perf ? next_perf : next_bpf)(ring, tail, head - tail, &span);
		if (state != FOUND || (sink->times && span.time > sink->until))
			break;
		if (span.start < 0)
			continue;
		if (deliver(ring, &span, sink, count++) < 0)
			return -1;
		if ((Py_ssize_t)span.size < shortest)
			shortest = span.size;
		if ((Py_ssize_t)span.size > longest)
			longest = span.size;
	}
	if (ring->is_spool)
		free_read(ring, start, tail);
	if (!advance(ring, start, tail)) {
		if (sink->list && PyList_SetSlice(sink->list, 0, count, NULL) < 0)
			return -1;
		return consume(ring, sink, spool);
	}
	ring->shortest = shortest;
	ring->longest = longest;
	/* Good records come first; the next call reports the damage. */
	if (state == DAMAGED && !count) {
		damaged(tail);
		return -1;
	}
	return count;
}

static int parse_take(Ring *ring, PyObject *args, unsigned *limit, unsigned *size, Ring **spool)
{
	*spool = NULL;
	return PyArg_ParseTuple(args, "II|O!", limit, size, Py_TYPE((PyObject *)ring), spool) &&
	       (!*spool || can_move(ring, *spool));
}

/* take(limit, pad_to[, spool]) -> payloads */
static PyObject *ring_take(Ring *ring, PyObject *args)
{
	unsigned int limit, size;
	Ring *spool;

	if (!parse_take(ring, args, &limit, &size, &spool))
		return NULL;
	Sink sink = {limit, size, .list = PyList_New(0)};

	if (sink.list && consume(ring, &sink, spool) < 0)
		Py_CLEAR(sink.list);
	return sink.list;
}

/* take_timed(pad_to, until) -> (payloads, their times as an array of u64) */
static PyObject *ring_take_timed(Ring *ring, PyObject *args)
{
	unsigned int size;
	unsigned long long until;
	uint64_t tail, head;
	PyObject *result = NULL;

	if (!PyArg_ParseTuple(args, "IK", &size, &until) || !ring_positions(ring, &tail, &head))
		return NULL;
	Sink sink = {(head - tail) / 8, size, .list = PyList_New(0), .until = until};

	if (!sink.list)
		return NULL;
	sink.times = PyMem_Malloc(head - tail);
	Py_ssize_t count = sink.times ? consume(ring, &sink, NULL) : (PyErr_NoMemory(), -1);

	if (count >= 0)
		result = Py_BuildValue("Oy#", sink.list, sink.times, count * 8);
	PyMem_Free(sink.times);
	Py_DECREF(sink.list);
	return result;
}

/* take_packed(limit, size[, spool]) -> payloads of exactly that size, joined */
static PyObject *ring_take_packed(Ring *ring, PyObject *args)
{
	unsigned int limit, size;
	Ring *spool;

	if (!parse_take(ring, args, &limit, &size, &spool))
		return NULL;
	Sink sink = {limit, size, .packed = PyMem_Malloc((size_t)limit * size)};

	if (!sink.packed)
		return PyErr_NoMemory();
	Py_ssize_t count = consume(ring, &sink, spool);
	PyObject *result = count < 0 ? NULL : PyBytes_FromStringAndSize(sink.packed, count * size);

	PyMem_Free(sink.packed);
	return result;
}

static PyObject *ring_take_raw(Ring *ring, PyObject *unused)
{
	uint64_t tail, head;

	if (!ring_positions(ring, &tail, &head))
		return NULL;
	if (!ring->is_perf)
		return PyErr_Format(PyExc_TypeError, "only a perf ring can be read raw");
	PyObject *result = PyBytes_FromStringAndSize(NULL, head - tail);

	if (result) {
		copy_out(ring, PyBytes_AsString(result), tail, head - tail);
		release(ring->tail, head);
	}
	return result;
}

static PyObject *ring_pending(Ring *ring, PyObject *unused)
{
	uint64_t tail, head;

	return ring_positions(ring, &tail, &head) ? PyLong_FromSize_t(head - tail) : NULL;
}

static PyObject *ring_close(Ring *ring, PyObject *unused)
{
	ring->data = NULL;
	for (int i = 0; i < 2; i++) {
		if (ring->mapped[i].start && ring->generation == generation)
			munmap(ring->mapped[i].start, ring->mapped[i].size);
		ring->mapped[i].start = NULL;
	}
	Py_RETURN_NONE;
}

static char *map(Ring *ring, int index, int fd, size_t offset, size_t size, int protection)
{
	int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
	char *start = mmap(NULL, size, protection, flags, fd, fd < 0 ? 0 : offset);

	if (start == MAP_FAILED)
		return (char *)PyErr_SetFromErrno(PyExc_OSError);
	/* A forked child would otherwise keep the buffer alive. */
	madvise(start, size, MADV_DONTFORK);
	ring->mapped[index].size = size;
	return ring->mapped[index].start = start;
}

/*
 * Ring(fd, size, is_perf), where size is that of the data: a power of two, in whole pages.
 * With an fd of -1 it is a spool.
 */
static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	Py_ssize_t size, page = sysconf(_SC_PAGESIZE);
	int fd, is_perf;

	if (!PyArg_ParseTuple(args, "inp", &fd, &size, &is_perf))
		return NULL;
	if (size < page || size & (size - 1) || (fd < 0 && (is_perf || (size_t)size < SPOOL_CHUNK)))
		return PyErr_Format(PyExc_ValueError, "a ring cannot have %zd bytes", size);
	Ring *ring = (Ring *)PyType_GenericAlloc(type, 0);

	if (!ring)
		return NULL;
	ring->size = size;
	ring->generation = generation;
	ring->is_perf = is_perf;
	ring->is_spool = fd < 0;
	ring->shortest = PY_SSIZE_T_MAX;
	char *ours = map(ring, 0, fd, 0, is_perf ? page + size : page, PROT_READ | PROT_WRITE);
	int access = PROT_READ | (ring->is_spool ? PROT_WRITE : 0);
	char *theirs = ours && !is_perf ? map(ring, 1, fd, page, page + size, access) : ours;

	if (!theirs) {
		Py_DECREF(ring);
		return NULL;
	}
	ring->tail = (uint64_t *)(ours + is_perf * offsetof(struct perf_event_mmap_page, data_tail));
	ring->head = (uint64_t *)(theirs + is_perf * offsetof(struct perf_event_mmap_page, data_head));
	ring->data = theirs + page;
	return (PyObject *)ring;
}

static void ring_free(Ring *ring)
{
	PyTypeObject *type = Py_TYPE((PyObject *)ring);

	Py_DECREF(ring_close(ring, NULL));
	PyObject_Free(ring);
	Py_DECREF(type);
}

static PyMethodDef ring_methods[] = {
	{"take", (PyCFunction)ring_take, METH_VARARGS, "Consume payloads, as a list."},
	{"take_timed", (PyCFunction)ring_take_timed, METH_VARARGS, "Consume payloads and times."},
	{"take_packed", (PyCFunction)ring_take_packed, METH_VARARGS, "Consume payloads, joined."},
	{"take_raw", (PyCFunction)ring_take_raw, METH_NOARGS, "Consume perf records, with headers."},
	{"relay", (PyCFunction)ring_relay, METH_VARARGS, "Keep moving records to a spool."},
	{"pending", (PyCFunction)ring_pending, METH_NOARGS, "How many bytes wait to be read."},
	{"close", (PyCFunction)ring_close, METH_NOARGS, "Unmap the ring."},
	{0},
};
static PyMemberDef ring_members[] = {
	{"lost", T_ULONGLONG, offsetof(Ring, lost), READONLY},
	{"shortest", T_PYSSIZET, offsetof(Ring, shortest), READONLY},
	{"longest", T_PYSSIZET, offsetof(Ring, longest), READONLY},
	{0},
};
static PyType_Slot ring_slots[] = {
	{Py_tp_new, ring_new},
	{Py_tp_dealloc, ring_free},
	{Py_tp_methods, ring_methods},
	{Py_tp_members, ring_members},
	{0},
};
static PyType_Spec ring_spec = {"bpfload._native.Ring", sizeof(Ring), 0, Py_TPFLAGS_DEFAULT,
				ring_slots};

static int add_ring(PyObject *module)
{
	PyObject *type = PyType_FromSpec(&ring_spec);
	int status = type ? PyModule_AddObjectRef(module, "Ring", type) : -1;

	Py_XDECREF(type);
	pthread_atfork(NULL, NULL, after_fork);
	return status;
}
NATIVE_PART(add_ring);
