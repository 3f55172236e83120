/* Moves a BPF ring's records to a spool, which is a larger ring in our own memory. */
#include "ring.h"
#include <poll.h>
#include <sys/eventfd.h>

#define PATIENCE 8 /* turns of a relay in which the reader takes nothing */
#define IDLE_NS 10000000 /* programs can submit without a wake-up */

int can_move(Ring *ring, Ring *spool)
{
	uint64_t tail, head;

	if (ring->is_perf || !spool->is_spool || spool->size < ring->size + SPOOL_CHUNK) {
		PyErr_SetString(PyExc_TypeError, "records move from a BPF ring to a larger spool");
		return 0;
	}
	return ring_positions(ring, &tail, &head) && ring_positions(spool, &tail, &head);
}

/*
 * Move the finished records to a spool, and say how many moved, or -1 if another thread
 * is at it. The writer keeps out of the piece that the reader is in, which will be freed whole.
 */
static long move(Ring *ring, Ring *spool)
{
	long count = 0;
	Span span;

	if (__atomic_test_and_set(&ring->is_moving, __ATOMIC_ACQUIRE))
		return -1;
	uint64_t tail = acquire(ring->tail), head = acquire(ring->head), end = *spool->head;
	uint64_t full = (acquire(spool->tail) & ~(SPOOL_CHUNK - 1)) + spool->size;

	for (; tail != head; tail += span.step) {
		if (next_bpf(ring, tail, head - tail, &span) != FOUND || end + span.step > full)
			break;
		if (span.start < 0)
			continue;
		size_t at = end & (spool->size - 1), room = spool->size - at;
		size_t first = span.step < room ? span.step : room;

		copy_out(ring, (char *)spool->data + at, tail, first);
		copy_out(ring, (char *)spool->data, tail + first, span.step - first);
		end += span.step;
		count++;
	}
	release(spool->head, end);
	release(ring->tail, tail);
	__atomic_clear(&ring->is_moving, __ATOMIC_RELEASE);
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
	return count;
}

/*
 * relay(spool, fd, ready, stop, nap_ns) moves records until `stop` is readable, and signals the
 * eventfd `ready` while any wait. It does not hold the GIL. Neither ring may be closed meanwhile.
 * A large ring is left to a reader that keeps up, since filling fresh pages costs more than reading.
 */
PyObject *ring_relay(Ring *ring, PyObject *args)
{
	struct pollfd waits[2] = {{.events = POLLIN}, {.events = POLLIN}};
	struct timespec nap = {0}, idle = {.tv_nsec = IDLE_NS};
	Ring *spool;
	int ready;

	if (!PyArg_ParseTuple(args, "O!iiil", Py_TYPE((PyObject *)ring), &spool, &waits[1].fd, &ready,
			      &waits[0].fd, &nap.tv_nsec) || !can_move(ring, spool))
		return NULL;
	uint64_t tolerated = ring->size > SPOOL_CHUNK ? ring->size / 4 : 0, last_tail = 0;

	Py_BEGIN_ALLOW_THREADS
	for (unsigned still = 0; !waits[0].revents;) {
		uint64_t tail = acquire(ring->tail), waiting = acquire(ring->head) - tail;

		still = waiting && tail == last_tail ? still + 1 : 0;
		last_tail = tail;
		long count = waiting > tolerated || still > PATIENCE ? move(ring, spool) : 0;

		if (count || waiting)
			eventfd_write(ready, 1);
		/* With a record left behind the ring stays readable, and waiting on it would spin. */
		if (count || acquire(ring->tail) != acquire(ring->head))
			ppoll(waits, 1, &nap, NULL);
		else
			ppoll(waits, 2, &idle, NULL);
	}
	Py_END_ALLOW_THREADS
	Py_RETURN_NONE;
}
