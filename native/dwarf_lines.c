/* Runs a line program. bpfload/formats/dwarf/lines.py describes the rows. */
#include "dwarf_bytes.h"
#include <stdlib.h>

enum { EXTENDED, COPY, ADVANCE_PC, ADVANCE_LINE, SET_FILE, SET_COLUMN, NEGATE_STATEMENT };
enum { CONSTANT_ADD_PC = 8, FIXED_ADVANCE_PC, SET_PROLOGUE_END };
enum { END_SEQUENCE = 1, SET_ADDRESS };
enum { STATEMENT = 1, PROLOGUE_END = 2, END = 4 };

struct row {
	uint64_t address;
	uint32_t view, file, line, column, flags, order;
};

struct header {
	unsigned char step, flags, line_range, first_special;
	int line_base;
	struct bytes operand_counts;
};

static int compare(const void *left, const void *right)
{
	const struct row *a = left, *b = right;

	if (a->address != b->address)
		return a->address < b->address ? -1 : 1;
	if ((a->flags ^ b->flags) & END)
		return a->flags & END ? -1 : 1;
	return a->order < b->order ? -1 : a->order > b->order;
}

static bool add_row(struct output *out, struct row *state)
{
	state->order = out->size / sizeof(*state);
	char *room = extend(out, sizeof(*state));

	if (room)
		memcpy(room, state, sizeof(*state));
	state->view++;
	state->flags &= STATEMENT;
	return room;
}

static void advance(struct row *state, uint64_t distance)
{
	state->address += distance;
	state->view = distance ? 0 : state->view;
}

static uint64_t signed_leb(struct bytes *b)
{
	Py_ssize_t start = b->at;
	uint64_t value = leb(b), bits = 7 * (b->at - start), sign = bits && bits < 64 ? 1ULL << (bits - 1) : 0;

	return (value ^ sign) - sign;
}

static bool run(struct bytes *program, const struct header *h, struct output *out)
{
	const struct row initial = {.file = 1, .line = 1, .flags = h->flags};
	struct row state = initial;
	bool has_room = true, is_discarded = false;
	size_t kept = 0;

	while (has_room && program->at < program->size) {
		unsigned code = fixed(program, 1);

		if (code >= h->first_special) {
			advance(&state, (code - h->first_special) / h->line_range * h->step);
			state.line += h->line_base + (code - h->first_special) % h->line_range;
			has_room = add_row(out, &state);
			continue;
		}
		switch (code) {
		case COPY:
			has_room = add_row(out, &state);
			break;
		case ADVANCE_PC:
			advance(&state, leb(program) * h->step);
			break;
		case ADVANCE_LINE:
			state.line += signed_leb(program);
			break;
		case SET_FILE:
			state.file = leb(program);
			break;
		case SET_COLUMN:
			state.column = leb(program);
			break;
		case NEGATE_STATEMENT:
			state.flags ^= STATEMENT;
			break;
		case CONSTANT_ADD_PC:
			advance(&state, (255 - h->first_special) / h->line_range * h->step);
			break;
		case FIXED_ADVANCE_PC:
			state.address += fixed(program, 2);
			break;
		case SET_PROLOGUE_END:
			state.flags |= PROLOGUE_END;
			break;
		case EXTENDED: {
			uint64_t length = leb(program);
			struct bytes operands = *program;
			unsigned kind = fixed(&operands, 1);

			skip(program, length ? length : UINT64_MAX);
			if (kind == SET_ADDRESS) {
				state.address = fixed(&operands, length > 8 ? 8 : 4);
				state.view = 0;
				is_discarded |= state.address + 2 < 4;
			} else if (kind == END_SEQUENCE) {
				state.flags = END;
				has_room = add_row(out, &state);
				state = initial;
				kept = out->size = is_discarded ? kept : out->size;
				is_discarded = false;
			}
			break;
		}
		default:
			for (int count = h->operand_counts.data[code - 1]; count; count--)
				leb(program);
		}
	}
	out->size = kept;
	if (has_room && overran(program))
		PyErr_SetString(PyExc_ValueError, "a line program is cut short");
	return has_room && !overran(program);
}

static PyObject *dwarf_lines(PyObject *self, PyObject *args)
{
	struct bytes program = {0};
	struct header h = {0};
	struct output out = {0};
	PyObject *rows = NULL;

	if (!PyArg_ParseTuple(args, "y#(bbibby#)", BYTES(program), &h.step, &h.flags, &h.line_base,
			      &h.line_range, &h.first_special, BYTES(h.operand_counts)))
		return NULL;
	if (!h.line_range || !h.first_special || h.operand_counts.size < h.first_special - 1)
		return PyErr_Format(PyExc_ValueError, "a line table's header makes no sense");
	if (run(&program, &h, &out)) {
		if (out.size)
			qsort(out.data, out.size / sizeof(struct row), sizeof(struct row), compare);
		rows = PyBytes_FromStringAndSize(out.data, out.size);
	}
	PyMem_Free(out.data);
	return rows;
}

NATIVE_FUNCTIONS({"dwarf_lines", dwarf_lines, METH_VARARGS, "Run a line program, and sort its rows."});
