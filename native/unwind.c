/*
 * The short way up a copy of a stack, which tracks only the stack and frame pointers.
 * bpfload/stacks/unwind.py gives it a step for each address, and does the frames that need more.
 */
#include "native.h"
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MOST_FRAMES 1024
/* From linux/perf_event.h, which the systems that only read recordings lack. */
#define CONTEXT_USER ((uint64_t)-512)
#define ABI_64 2
#define MODE_MASK 7

enum { SHORT, GENERAL, OUTERMOST, NOT_CODE }; /* the kind of a step */
enum { KIND, HAS_RULES, FROM_FP, DISTANCE, RETURN_AT, FP_AT, STEP_FIELDS };
typedef enum { RAISED = -1, NEEDS_MORE, COMPLETE, BROKEN, OUT_OF_STACK } Ending;

typedef struct {
	PyObject *steps, *find_step; /* a dict by address, and the function for those not in it */
	uint64_t code_mask, pc, sp, fp, link;
	const char *stack;
	Py_ssize_t size;
	size_t frames, bound_count;
	uint64_t chain[MOST_FRAMES + 1], bounds[MOST_FRAMES + 1];
} Walk;

/* The fields of a sample that has the COMMON ones of bpfload/perfdata/samples.py, and a chain. */
typedef struct {
	uint32_t type;
	uint16_t misc, size;
	uint64_t id, ip;
	uint32_t pid, tid;
	uint64_t time;
	uint32_t cpu, unused;
	uint64_t period, chain_length;
} SampleHead;

static bool step_at(Walk *walk, uint64_t place, long *fields)
{
	PyObject *key = PyLong_FromUnsignedLongLong(place);
	PyObject *step = key ? Py_XNewRef(PyDict_GetItem(walk->steps, key)) : NULL;

	if (key && !step)
		step = PyObject_CallFunctionObjArgs(walk->find_step, key, NULL);
	for (int n = 0; step && n < STEP_FIELDS; n++) {
		PyObject *field = PyTuple_GetItem(step, n);

		if (!field || ((fields[n] = PyLong_AsLong(field)) == -1 && PyErr_Occurred()))
			Py_CLEAR(step);
	}
	Py_XDECREF(key);
	Py_XDECREF(step);
	return step;
}

/* A slot below the frame's stack pointer is no longer in use. */
static bool read_slot(const Walk *walk, uint64_t sp, uint64_t address, uint64_t *value)
{
	if (address < sp || walk->size < 8 || address - walk->sp > (uint64_t)walk->size - 8)
		return false;
	memcpy(value, walk->stack + (address - walk->sp), 8);
	return true;
}

static Ending follow(Walk *walk)
{
	uint64_t pc = walk->pc, sp = walk->sp, fp = walk->fp, place = pc;
	long step[STEP_FIELDS];

	walk->chain[0] = pc;
	walk->bounds[0] = sp;
	walk->frames = walk->bound_count = 1;
	for (int depth = 0; depth < MOST_FRAMES; depth++) {
		if (!step_at(walk, place, step))
			return RAISED;
		if (step[KIND] == GENERAL)
			return NEEDS_MORE;
		if (step[KIND] != SHORT) {
			/* A return address outside all code was a wrong guess, and is not shown. */
			walk->frames -= step[KIND] == NOT_CODE && depth;
			return step[KIND] == OUTERMOST ? COMPLETE : BROKEN;
		}
		uint64_t cfa = (step[FROM_FP] ? fp : sp) + step[DISTANCE], slot = cfa + step[RETURN_AT];

		walk->bounds[walk->bound_count++] = cfa;
		if (!step[RETURN_AT] && depth)
			return NEEDS_MORE;
		if (!step[RETURN_AT])
			pc = walk->link;
		else if (!read_slot(walk, sp, slot, &pc))
			return step[HAS_RULES] && slot >= sp ? OUT_OF_STACK : BROKEN;
		/* In an epilogue, the frame pointer has been read back already. */
		if (step[FP_AT])
			read_slot(walk, sp, cfa + step[FP_AT], &fp);
		if (!(pc &= walk->code_mask))
			return COMPLETE;
		walk->chain[walk->frames++] = pc;
		sp = cfa;
		place = pc - 1;
	}
	return BROKEN;
}

/* walk_stack(steps, find_step, code_mask, (pc, sp, fp, link), stack) -> (ending, chain, bounds) */
static PyObject *walk_stack(PyObject *module, PyObject *args)
{
	Walk walk;
	Ending ending;

	if (!PyArg_ParseTuple(args, "O!OK(KKKK)y#", &PyDict_Type, &walk.steps, &walk.find_step,
			      &walk.code_mask, &walk.pc, &walk.sp, &walk.fp, &walk.link, &walk.stack,
			      &walk.size) || (ending = follow(&walk)) == RAISED)
		return NULL;
	return Py_BuildValue("iy#y#", ending, walk.chain, (Py_ssize_t)(8 * walk.frames), walk.bounds,
			     (Py_ssize_t)(8 * walk.bound_count));
}

/* Take `count` items of `size` bytes from the front of a record, or give NULL. */
static const char *take(const char **at, const char *end, uint64_t count, size_t size)
{
	const char *start = *at;

	if (!start || count > (end - start) / size)
		return *at = NULL;
	*at += count * size;
	return start;
}

static uint64_t word_at(const char *words, size_t index)
{
	uint64_t word = 0;

	if (words)
		memcpy(&word, words + 8 * index, 8);
	return word;
}

/*
 * unwind_sample(steps, find_step, code_mask, (registers, pc, sp, fp, link), data, start, id)
 *   -> (ending, the size of the copy, the sample with its whole chain in place of that copy)
 * The sample starts within `data`, and has so many registers, with those four at these indexes.
 * None means that the short way does not serve.
 */
static PyObject *unwind_sample(PyObject *module, PyObject *args)
{
	unsigned register_count, pc, sp, fp, link;
	unsigned long long id;
	Py_ssize_t size, start;
	const char *data;
	SampleHead head;
	Walk walk;

	if (!PyArg_ParseTuple(args, "O!OK(IIIII)y#nK", &PyDict_Type, &walk.steps, &walk.find_step,
			      &walk.code_mask, &register_count, &pc, &sp, &fp, &link, &data, &size,
			      &start, &id))
		return NULL;
	if (start < 0 || size - start < (Py_ssize_t)sizeof(head) || pc >= register_count ||
	    sp >= register_count || fp >= register_count)
		Py_RETURN_NONE;
	memcpy(&head, data + start, sizeof(head));
	if (head.size < sizeof(head) || head.size > size - start)
		Py_RETURN_NONE;
	const char *at = data + start + sizeof(head), *end = data + start + head.size;
	const char *kernel = take(&at, end, head.chain_length, 8);
	uint64_t abi = word_at(take(&at, end, 1, 8), 0);
	const char *registers = take(&at, end, register_count, 8);
	uint64_t room = word_at(take(&at, end, 1, 8), 0);

	walk.stack = take(&at, end, room, 1);
	uint64_t used = word_at(take(&at, end, 1, 8), 0), kept = 0, marker = CONTEXT_USER;

	if (!at || abi != ABI_64)
		Py_RETURN_NONE;
	walk.size = used < room ? used : room;
	walk.pc = word_at(registers, pc);
	walk.sp = word_at(registers, sp);
	walk.fp = word_at(registers, fp);
	walk.link = link < register_count ? word_at(registers, link) : 0;
	Ending ending = follow(&walk);

	if (ending == RAISED)
		return NULL;
	while (kept < head.chain_length && word_at(kernel, kept) != marker)
		kept++;
	head.chain_length = kept + 1 + walk.frames;
	size = sizeof(head) + 8 * head.chain_length;
	if (ending == NEEDS_MORE || size > UINT16_MAX)
		Py_RETURN_NONE;
	PyObject *sample = PyBytes_FromStringAndSize(NULL, size);

	if (!sample)
		return NULL;
	char *to = PyBytes_AsString(sample);

	head.size = size;
	head.misc &= MODE_MASK;
	head.id = id;
	head.unused = 0;
	memcpy(to, &head, sizeof(head));
	memcpy(to += sizeof(head), kernel, 8 * kept);
	memcpy(to += 8 * kept, &marker, 8);
	memcpy(to + 8, walk.chain, 8 * walk.frames);
	return Py_BuildValue("inN", ending, walk.size, sample);
}

NATIVE_FUNCTIONS({"walk_stack", walk_stack, METH_VARARGS, "Unwind a copy of a stack."},
		 {"unwind_sample", unwind_sample, METH_VARARGS, "Put a chain in place of a copy."});
