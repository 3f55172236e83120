/*
 * The short way up a copy of a stack, which tracks only the stack and frame pointers.
 * bpfload/stacks/unwind.py gives it a step for each address, and does the frames that need more.
 */
#include "text.h"
#include <stdint.h>

#define MOST_FRAMES 1024
/* From linux/perf_event.h, which the systems that only read recordings lack. */
#define CONTEXT_USER ((uint64_t)-512)
#define SAMPLE 9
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
			return step[HAS_RULES] && slot >= sp && slot <= INT64_MAX ? OUT_OF_STACK : BROKEN;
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

/* How many registers a sample has, and the indexes of four of them. */
typedef struct {
	unsigned count, pc, sp, fp, link;
} Places;

/* Whether a whole sample with at least these fields lies there. */
static bool read_head(Bytes data, size_t at, SampleHead *head)
{
	Bytes rest = slice(data, at, data.size);

	if (rest.size < sizeof(*head))
		return false;
	memcpy(head, rest.data, sizeof(*head));
	return head->type == SAMPLE && head->size >= sizeof(*head) && head->size <= rest.size;
}

/* Write a sample with its whole chain in place of its copy of the stack. */
static Ending rewrite(Walk *walk, const Places *places, const char *sample, SampleHead head, Out *out)
{
	const char *at = sample + sizeof(head), *end = sample + head.size;
	const char *kernel = take(&at, end, head.chain_length, 8);
	uint64_t abi = word_at(take(&at, end, 1, 8), 0);
	const char *registers = take(&at, end, places->count, 8);
	uint64_t room = word_at(take(&at, end, 1, 8), 0);

	walk->stack = take(&at, end, room, 1);
	uint64_t used = word_at(take(&at, end, 1, 8), 0), kept = 0, marker = CONTEXT_USER;

	if (!at || abi != ABI_64 || places->pc >= places->count || places->sp >= places->count ||
	    places->fp >= places->count)
		return NEEDS_MORE;
	walk->size = used < room ? used : room;
	walk->pc = word_at(registers, places->pc);
	walk->sp = word_at(registers, places->sp);
	walk->fp = word_at(registers, places->fp);
	walk->link = places->link < places->count ? word_at(registers, places->link) : 0;
	Ending ending = follow(walk);

	while (kept < head.chain_length && word_at(kernel, kept) != marker)
		kept++;
	head.chain_length = kept + 1 + walk->frames;
	size_t size = sizeof(head) + 8 * head.chain_length;

	if (ending <= NEEDS_MORE || size > UINT16_MAX)
		return ending == RAISED ? RAISED : NEEDS_MORE;
	head.size = size;
	head.misc &= MODE_MASK;
	head.unused = 0;
	put(out, &head, sizeof(head));
	put(out, kernel, 8 * kept);
	put(out, &marker, 8);
	put(out, walk->chain, 8 * walk->frames);
	return ending;
}

/*
 * unwind_samples(steps, find_step, code_mask, places, data, (start, end), id, full_size)
 *   -> (the rewritten samples, their number, how many outgrew a full copy, where it stopped)
 * It stops before the end at a sample for which the short way does not serve.
 */
static PyObject *unwind_samples(PyObject *module, PyObject *args)
{
	Py_ssize_t size, at, end, full_size, count = 0, too_deep = 0;
	Ending ending = COMPLETE;
	unsigned long long id;
	const u8 *data;
	SampleHead head;
	Out out = {0};
	Places places;
	Walk walk;

	if (!PyArg_ParseTuple(args, "O!OK(IIIII)y#(nn)Kn", &PyDict_Type, &walk.steps, &walk.find_step,
			      &walk.code_mask, &places.count, &places.pc, &places.sp, &places.fp,
			      &places.link, &data, &size, &at, &end, &id, &full_size))
		return NULL;
	for (; at < end && read_head((Bytes){data, size}, at, &head); at += head.size, count++) {
		head.id = id;
		if ((ending = rewrite(&walk, &places, (const char *)data + at, head, &out)) <= NEEDS_MORE)
			break;
		too_deep += ending == OUT_OF_STACK && walk.size >= full_size;
	}
	PyObject *result = ending == RAISED ? NULL
			   : out.failed	    ? PyErr_NoMemory()
					    : Py_BuildValue("y#nnn", out.size ? out.data : "",
							    (Py_ssize_t)out.size, count, too_deep, at);

	PyMem_Free(out.data);
	return result;
}

/* end_of_run(data, start, until) -> where the samples of one event and process end, up to a time */
static PyObject *end_of_run(PyObject *module, PyObject *args)
{
	unsigned long long until;
	SampleHead first, head;
	Py_ssize_t size, at;
	const u8 *data;

	if (!PyArg_ParseTuple(args, "y#nK", &data, &size, &at, &until))
		return NULL;
	if (read_head((Bytes){data, size}, at, &first))
		while (read_head((Bytes){data, size}, at, &head) && head.id == first.id &&
		       head.pid == first.pid && head.time >= first.time && head.time <= until)
			at += head.size;
	return PyLong_FromSsize_t(at);
}

NATIVE_FUNCTIONS({"walk_stack", walk_stack, METH_VARARGS, "Unwind a copy of a stack."},
		 {"unwind_samples", unwind_samples, METH_VARARGS, "Put chains in place of copies."},
		 {"end_of_run", end_of_run, METH_VARARGS, "Pass over samples that are alike."});
