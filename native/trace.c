/* TraceFormatter: pairs each call's entry with its exit, thread by thread. */
#include "trace.h"
#include <structmember.h>

#define BUCKETS 1024

typedef struct {
	PyObject_HEAD
	Printer printer;
	PyObject *table_bytes, *stack_writer;
	Thread *threads[BUCKETS];
	/* Only calls that the kernel passed at their exit are wanted. */
	bool filtered;
	bool has_origin, unwinding;
	u32 lost_seen;
	unsigned long long lost, calls_left;
	unsigned long long latest; /* the time of the last record */
} Formatter;

static int damaged(void)
{
	PyErr_SetString(PyExc_ValueError, "a record is damaged");
	return -1;
}

static Thread **place_of(Formatter *self, u32 key)
{
	Thread **place = &self->threads[key % BUCKETS];

	while (*place && (*place)->key != key)
		place = &(*place)->next;
	return place;
}

static Thread *thread_for(Formatter *self, u32 key)
{
	Thread **place = place_of(self, key);

	if (!*place && (*place = PyMem_Calloc(1, sizeof(Thread))))
		(*place)->key = key;
	return *place ? *place : (Thread *)PyErr_NoMemory();
}

static void forget(Thread **place)
{
	Thread *thread = *place;

	*place = thread->next;
	Py_XDECREF(thread->entry_owner);
	Py_XDECREF(thread->stack);
	Py_XDECREF(thread->augmented[0]);
	Py_XDECREF(thread->augmented[1]);
	PyMem_Free(thread);
}

static void end_call(Formatter *self, Thread *thread, Ending ending, Bytes exit, u64 time)
{
	if (thread->entry_owner && self->calls_left && (ending == RETURNED || !self->filtered)) {
		self->calls_left--;
		print_call(&self->printer, thread, ending, exit, time);
	}
	Py_CLEAR(thread->entry_owner);
	Py_CLEAR(thread->stack);
	thread->announced = thread->was_found = false;
}

/* Python unwinds a stack as soon as it arrives, while the mappings that it knows still apply. */
static int take_stack(Formatter *self, Thread *thread, Bytes captures, u64 time)
{
	Out *copy = &self->printer.scratch;

	if (!self->stack_writer)
		return 0;
	copy->size = 0;
	for (Piece piece; next_piece(captures, &piece); captures = piece.rest)
		if (piece.step == STACK_STEP)
			put(copy, piece.bytes.data, piece.bytes.size);
	if (!copy->size)
		return 0;
	Py_CLEAR(thread->stack);
	self->unwinding = true;
	thread->stack = PyObject_CallFunction(self->stack_writer, "IKy#", thread->pid, time,
					      copy->data, (Py_ssize_t)copy->size);
	self->unwinding = false;
	if (thread->stack && !bytes_of(thread->stack).data)
		Py_CLEAR(thread->stack);
	return thread->stack ? 0 : -1;
}

/* The kernel's count wraps, and records from different CPUs may carry it out of order. */
static void note_lost(Formatter *self, u32 total, u64 time)
{
	s32 more = total - self->lost_seen;

	if (more > 0 && self->calls_left) {
		self->lost_seen = total;
		self->lost += more;
		print_lost(&self->printer, more, time);
	}
}

static void take_thread(Formatter *self, Thread *thread, Bytes bytes)
{
	struct thread_record record;

	memcpy(&record, bytes.data, sizeof(record));
	/* The id may have been another thread's, whose end was lost. */
	if (record.previous != thread->key)
		end_call(self, thread, RESULT_LOST, (Bytes){0}, 0);
	Thread **former = place_of(self, record.previous);

	if (*former && *former != thread) {
		/* execve gave it its leader's id, in the middle of the call. */
		thread->entry = (*former)->entry;
		thread->entry_owner = Py_XNewRef((*former)->entry_owner);
		thread->entered_at = (*former)->entered_at;
		thread->stack = Py_XNewRef((*former)->stack);
		thread->announced = (*former)->announced;
		thread->was_found = (*former)->was_found;
		forget(former);
	}
	thread->pid = record.pid;
	thread->tid = record.tid;
	memcpy(thread->comm, record.comm, COMM_SIZE);
	thread->label_size = 0;
	print_thread(&self->printer, thread);
}

static u64 time_of(Bytes record)
{
	return number_at(record, offsetof(struct header, time), 8);
}

static bool is_entry(const Formatter *self, Bytes bytes)
{
	return bytes.size >= sizeof(struct enter_record) && *bytes.data == RECORD_ENTER &&
	       number_at(bytes, offsetof(struct header, slot), 2) < self->printer.tables.call_count;
}

/* Whatever a thread does next, it has left the call that it was in. */
static void begin_call(Formatter *self, Thread *thread, Bytes entry, PyObject *owner)
{
	if (thread->was_found && thread->entered_at == time_of(entry))
		return;
	if (thread->entry_owner)
		end_call(self, thread, RESULT_LOST, (Bytes){0}, time_of(entry));
	thread->entry = entry;
	thread->entry_owner = Py_NewRef(owner);
	thread->entered_at = time_of(entry);
}

static int take_record(Formatter *self, PyObject *record)
{
	static const size_t least[] = {
		[RECORD_ENTER] = sizeof(struct enter_record),
		[RECORD_EXIT] = sizeof(struct exit_record),
		[RECORD_THREAD] = sizeof(struct thread_record),
		[RECORD_SIGNAL] = sizeof(struct signal_record),
		[RECORD_GONE] = sizeof(struct header),
		[RECORD_AUGMENTED] = sizeof(struct header),
	};
	Bytes bytes = bytes_of(record);
	struct signal_record signal;
	struct header header;

	if (!bytes.data)
		return -1;
	if (!bytes.size || *bytes.data > RECORD_AUGMENTED || bytes.size < least[*bytes.data])
		return damaged();
	memcpy(&header, bytes.data, sizeof(header));
	Thread *thread = thread_for(self, header.thread);

	if (!thread)
		return -1;
	if (header.kind == RECORD_AUGMENTED) {
		/* Only the first 8 bytes of this header are ours. */
		Py_XDECREF(thread->augmented[0]);
		thread->augmented[0] = thread->augmented[1];
		thread->augmented[1] = Py_NewRef(record);
		return 0;
	}
	if (header.kind == RECORD_THREAD) {
		take_thread(self, thread, bytes);
		return 0;
	}
	Bytes entry = header.kind == RECORD_ENTER  ? bytes :
		      header.kind == RECORD_EXIT ? held_entry(bytes) : (Bytes){0};

	if (!self->has_origin)
		self->printer.origin = entry.size ? time_of(entry) : header.time;
	self->has_origin = true;
	self->latest = header.time;
	if (entry.size && !is_entry(self, entry))
		return damaged();
	if (entry.size)
		begin_call(self, thread, entry, record);
	else if (header.kind != RECORD_EXIT)
		end_call(self, thread, header.kind == RECORD_GONE ? NEVER_RETURNED : RESULT_LOST,
			 (Bytes){0}, header.time);
	note_lost(self, header.lost, header.time);
	switch (header.kind) {
	case RECORD_ENTER:
		return take_stack(self, thread, slice(bytes, least[RECORD_ENTER], bytes.size),
				  header.time);
	case RECORD_EXIT:
		if (self->stack_writer && take_stack(self, thread, exit_captures(bytes), header.time) < 0)
			return -1;
		end_call(self, thread, RETURNED, bytes, header.time);
		Py_CLEAR(thread->augmented[0]);
		Py_CLEAR(thread->augmented[1]);
		break;
	case RECORD_SIGNAL:
		memcpy(&signal, bytes.data, sizeof(signal));
		print_signal(&self->printer, thread, &signal);
		break;
	case RECORD_GONE:
		if (!self->filtered && self->calls_left)
			print_gone(&self->printer, thread, &header);
		forget(place_of(self, header.thread));
	}
	return 0;
}

static PyObject *take_output(Formatter *self)
{
	Printer *printer = &self->printer;
	Py_ssize_t rows = printer->rows.size, timeline = printer->timeline.size;

	printer->rows.size = printer->timeline.size = 0;
	if (printer->rows.failed || printer->timeline.failed || printer->scratch.failed)
		return PyErr_NoMemory();
	return Py_BuildValue("y#y#", rows ? printer->rows.data : "", rows,
			     timeline ? printer->timeline.data : "", timeline);
}

static PyObject *formatter_feed(Formatter *self, PyObject *records)
{
	if (!PyList_Check(records))
		return PyErr_Format(PyExc_TypeError, "records must be a list of bytes");
	/* Another Python thread may run meanwhile, and must not free what we hold. */
	if (self->unwinding)
		return PyErr_Format(PyExc_RuntimeError, "the formatter is in use");
	for (Py_ssize_t index = 0; index < PyList_Size(records) && self->calls_left; index++) {
		PyObject *record = Py_NewRef(PyList_GetItem(records, index));
		int status = take_record(self, record);

		Py_DECREF(record);
		if (status < 0)
			return NULL;
	}
	return take_output(self);
}

/* Take an entry that a thread holds, unless the ring has since told more of that thread. */
static PyObject *formatter_found(Formatter *self, PyObject *record)
{
	Bytes entry = bytes_of(record);

	if (!entry.data || (!is_entry(self, entry) && damaged()))
		return NULL;
	Thread *thread = *place_of(self, number_at(entry, offsetof(struct header, thread), 4));

	if (thread && time_of(entry) > thread->entered_at && !self->unwinding) {
		begin_call(self, thread, entry, record);
		thread->was_found = true;
	}
	Py_RETURN_NONE;
}

static PyObject *formatter_idle(Formatter *self, PyObject *args)
{
	unsigned long long now, patience;
	unsigned int lost;

	if (!PyArg_ParseTuple(args, "KIK", &now, &lost, &patience))
		return NULL;
	note_lost(self, lost, now);
	if (self->printer.style != STYLE_TEXT || self->filtered || !self->calls_left)
		return take_output(self);
	for (size_t bucket = 0; bucket < BUCKETS; bucket++) {
		for (Thread *thread = self->threads[bucket]; thread; thread = thread->next) {
			if (!thread->entry_owner || thread->announced ||
			    thread->entered_at + patience > now)
				continue;
			print_call(&self->printer, thread, WAITING, (Bytes){0}, now);
			thread->announced = true;
		}
	}
	return take_output(self);
}

static PyObject *formatter_finish(Formatter *self, PyObject *args)
{
	unsigned long long now;
	unsigned int lost;

	if (!PyArg_ParseTuple(args, "KI", &now, &lost))
		return NULL;
	note_lost(self, lost, now);
	for (size_t bucket = 0; bucket < BUCKETS; bucket++)
		for (Thread *thread = self->threads[bucket]; thread; thread = thread->next)
			end_call(self, thread, UNFINISHED, (Bytes){0}, now);
	return take_output(self);
}

static PyObject *formatter_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	static char *names[] = {"tables",   "style",	     "utf8",	  "colour",	  "timeline",
				"filtered", "absolute_time", "max_calls", "stack_writer", NULL};
	int style, utf8 = 0, colour = 0, timeline = 0, filtered = 0, absolute_time = 0;
	unsigned long long max_calls = 0;
	PyObject *tuple, *stack_writer = Py_None;

	if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!i|$pppppKO", names, &PyTuple_Type, &tuple,
					 &style, &utf8, &colour, &timeline, &filtered,
					 &absolute_time, &max_calls, &stack_writer))
		return NULL;
	Formatter *self = (Formatter *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->table_bytes = Py_NewRef(tuple);
	self->printer = (Printer){.style = style & 3, .utf8 = utf8, .colour = colour,
				  .with_timeline = timeline};
	self->stack_writer = stack_writer == Py_None ? NULL : Py_NewRef(stack_writer);
	self->filtered = filtered;
	self->has_origin = absolute_time;
	self->calls_left = max_calls ? max_calls : ~0ull;
	if (read_tables(&self->printer.tables, tuple) < 0)
		Py_CLEAR(self);
	return (PyObject *)self;
}

static void formatter_dealloc(Formatter *self)
{
	PyTypeObject *type = Py_TYPE((PyObject *)self);

	for (size_t bucket = 0; bucket < BUCKETS; bucket++)
		while (self->threads[bucket])
			forget(&self->threads[bucket]);
	Py_XDECREF(self->table_bytes);
	Py_XDECREF(self->stack_writer);
	PyMem_Free(self->printer.rows.data);
	PyMem_Free(self->printer.timeline.data);
	PyMem_Free(self->printer.scratch.data);
	PyObject_Free(self);
	Py_DECREF(type);
}

static PyMethodDef methods[] = {
	{"feed", (PyCFunction)formatter_feed, METH_O, "Take records; return rows and timeline."},
	{"found", (PyCFunction)formatter_found, METH_O, "Take the entry of a call in progress."},
	{"idle", (PyCFunction)formatter_idle, METH_VARARGS, "Show losses, and calls that block."},
	{"finish", (PyCFunction)formatter_finish, METH_VARARGS, "Show the unfinished calls."},
	{NULL},
};

static PyMemberDef members[] = {
	{"lost", T_ULONGLONG, offsetof(Formatter, lost), READONLY},
	{"latest", T_ULONGLONG, offsetof(Formatter, latest), READONLY},
	{"calls_left", T_ULONGLONG, offsetof(Formatter, calls_left), READONLY},
	{NULL},
};

static int add_formatter(PyObject *module)
{
	static PyType_Slot slots[] = {
		{Py_tp_new, formatter_new},
		{Py_tp_dealloc, formatter_dealloc},
		{Py_tp_methods, methods},
		{Py_tp_members, members},
		{0},
	};
	static PyType_Spec spec = {"bpfload._native.TraceFormatter", sizeof(Formatter), 0,
				   Py_TPFLAGS_DEFAULT, slots};
	PyObject *type = PyType_FromSpec(&spec);
	int status = type ? PyModule_AddObjectRef(module, "TraceFormatter", type) : -1;

	Py_XDECREF(type);
	return status;
}
NATIVE_PART(add_formatter);
