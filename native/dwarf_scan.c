/*
 * Skips through the entries of one DWARF unit without decoding them. The kernel has about
 * 15 million. bpfload/formats/dwarf/scan.py describes the results.
 */
#include "dwarf_bytes.h"

#define MAX_CODE 65535
#define MAX_DEPTH 1024
#define MAX_HOPS 8
#define MAX_NAME 200
#define POINTER_SIZE 9
#define VARIES (-1)

enum { AT_SIBLING = 0x01, AT_NAME = 0x03, AT_ORIGIN = 0x31, AT_SPECIFICATION = 0x47 };
enum {
	ADDR = 0x01, BLOCK2 = 0x03, BLOCK4, DATA2, DATA4, DATA8, STRING, BLOCK, BLOCK1, DATA1, FLAG,
	SDATA, STRP, UDATA, REF_ADDR, REF1, REF2, REF4, REF8, REF_UDATA, INDIRECT, SEC_OFFSET, EXPRLOC,
	FLAG_PRESENT, STRX, ADDRX, REF_SUP4, STRP_SUP, DATA16, LINE_STRP, REF_SIG8, IMPLICIT_CONST,
	LOCLISTX, RNGLISTX, REF_SUP8, STRX1, STRX2, STRX3, STRX4, ADDRX1, ADDRX2, ADDRX3, ADDRX4,
	GNU_ADDR_INDEX = 0x1f01, GNU_STR_INDEX, GNU_REF_ALT = 0x1f20, GNU_STRP_ALT,
};

struct abbreviation {
	Py_ssize_t specs; /* where its attributes are listed; 0 if the code is undefined */
	Py_ssize_t size;  /* of an entry, or VARIES */
	Py_ssize_t leading, varying_specs; /* the size of the values before the first that varies, and its spec */
	uint32_t tag;
	bool may_leap; /* over its children, as it ends with the offset of its sibling */
	bool has_children, is_wanted;
};

struct unit {
	struct bytes entries, table, tags, attributes, barren_tags;
	unsigned char address_size, offset_size, reference_size;
	struct abbreviation *codes;
	size_t code_count;
};

struct strings {
	struct bytes own, alternate, offsets;
};

static inline int form_size(const struct unit *u, uint64_t form)
{
	switch (form) {
	case FLAG_PRESENT: case IMPLICIT_CONST:
		return 0;
	case DATA1: case FLAG: case REF1: case STRX1: case ADDRX1:
		return 1;
	case DATA2: case REF2: case STRX2: case ADDRX2:
		return 2;
	case STRX3: case ADDRX3:
		return 3;
	case DATA4: case REF4: case REF_SUP4: case STRX4: case ADDRX4:
		return 4;
	case DATA8: case REF8: case REF_SIG8: case REF_SUP8:
		return 8;
	case DATA16:
		return 16;
	case ADDR:
		return u->address_size;
	case REF_ADDR:
		return u->reference_size;
	case STRP: case SEC_OFFSET: case STRP_SUP: case LINE_STRP: case GNU_REF_ALT: case GNU_STRP_ALT:
		return u->offset_size;
	}
	return VARIES;
}

/* Passes one value. Gives it if it is a number, and otherwise where it starts. */
static inline uint64_t pass_value(const struct unit *u, struct bytes *b, uint64_t form)
{
	Py_ssize_t start = b->at;
	int size = form_size(u, form);

	if (size != VARIES)
		return fixed(b, size);
	switch (form) {
	case SDATA: case UDATA: case REF_UDATA: case STRX: case ADDRX: case LOCLISTX: case RNGLISTX:
	case GNU_ADDR_INDEX: case GNU_STR_INDEX:
		return leb(b);
	case BLOCK: case EXPRLOC:
		skip(b, leb(b));
		break;
	case BLOCK1: case BLOCK2: case BLOCK4:
		skip(b, fixed(b, form == BLOCK1 ? 1 : form == BLOCK2 ? 2 : 4));
		break;
	case STRING:
		while (fixed(b, 1))
			;
		break;
	default:
		skip(b, UINT64_MAX);
	}
	return start;
}

static inline bool next_spec(struct bytes *table, uint64_t *attribute, uint64_t *form)
{
	*attribute = leb(table);
	*form = leb(table);
	if (*form == IMPLICIT_CONST)
		leb(table);
	return *attribute || *form;
}

static bool is_among(const struct bytes *set, uint64_t value)
{
	return value < 256 && set->size && memchr(set->data, value, set->size);
}

static bool damaged(void)
{
	PyErr_SetString(PyExc_ValueError, "an entry cannot be decoded");
	return false;
}

static bool read_table(struct unit *u)
{
	uint64_t code, attribute, form;

	if (u->table.at < 0 || u->entries.at < 0 || u->entries.size > UINT32_MAX)
		return damaged();
	while ((code = leb(&u->table))) {
		if (code > MAX_CODE)
			return damaged();
		if (code >= u->code_count) {
			size_t count = 2 * code + 256;
			struct abbreviation *codes = PyMem_Realloc(u->codes, count * sizeof(*codes));

			if (!codes)
				return PyErr_NoMemory();
			memset(codes + u->code_count, 0, (count - u->code_count) * sizeof(*codes));
			u->codes = codes;
			u->code_count = count;
		}
		struct abbreviation a = {.tag = leb(&u->table)};
		bool has_tag = is_among(&u->tags, a.tag);

		a.has_children = fixed(&u->table, 1);
		a.varying_specs = a.specs = u->table.at;
		while (next_spec(&u->table, &attribute, &form)) {
			int size = form_size(u, form);

			a.size = a.size == VARIES || size == VARIES ? VARIES : a.size + size;
			if (a.size != VARIES) {
				a.leading = a.size;
				a.varying_specs = u->table.at;
			}
			a.is_wanted |= has_tag && is_among(&u->attributes, attribute);
			a.may_leap = attribute == AT_SIBLING && form == REF4 && is_among(&u->barren_tags, a.tag);
		}
		u->codes[code] = a;
	}
	return true;
}

static inline const struct abbreviation *by_code(const struct unit *u, uint64_t code)
{
	return code < u->code_count && u->codes[code].specs ? &u->codes[code] : NULL;
}

/* Passes the entry whose code has just been read. NULL if it is damaged. */
static inline const struct abbreviation *pass_entry(struct unit *u, uint64_t code)
{
	const struct abbreviation *a = by_code(u, code);
	uint64_t attribute, form;

	if (a && a->size != VARIES) {
		skip(&u->entries, a->size);
	} else if (a) {
		struct bytes specs = {u->table.data, u->table.size, a->varying_specs};

		skip(&u->entries, a->leading);
		while (next_spec(&specs, &attribute, &form))
			pass_value(u, &u->entries, form == INDIRECT ? leb(&u->entries) : form);
	}
	return overran(&u->entries) ? NULL : a;
}

static struct bytes tail(struct bytes b, uint64_t at)
{
	return at < (uint64_t)b.size ? (struct bytes){b.data + at, b.size - at, 0} : (struct bytes){0};
}

static struct bytes string_of(const struct unit *u, const struct strings *s, uint64_t form, uint64_t value)
{
	struct bytes offsets = s->offsets;

	switch (form) {
	case STRING:
		return tail(u->entries, value);
	case STRP:
		return tail(s->own, value);
	case STRP_SUP: case GNU_STRP_ALT:
		return tail(s->alternate, value);
	case STRX: case STRX1: case STRX2: case STRX3: case STRX4: case GNU_STR_INDEX:
		skip(&offsets, value * u->offset_size);
		value = fixed(&offsets, u->offset_size);
		return tail(s->own, overran(&offsets) ? UINT64_MAX : value);
	}
	return (struct bytes){0};
}

static void put_offset(char *digits, uint32_t offset)
{
	for (int digit = 7; digit >= 0; digit--, offset >>= 4)
		digits[digit] = "0123456789abcdef"[offset & 15];
}

/*
 * The name of an entry, or of the one that it completes. If that is in another unit, `pointer`
 * is made to say where. If it is in another file, the name is empty.
 */
static struct bytes name_at(const struct unit *u, const struct strings *s, uint64_t offset, char pointer[POINTER_SIZE])
{
	for (int hop = 0; hop < MAX_HOPS && offset; hop++) {
		struct bytes entry = tail(u->entries, 0);
		uint64_t attribute, form;

		skip(&entry, offset);
		const struct abbreviation *a = by_code(u, leb(&entry));

		if (!a)
			break;
		struct bytes specs = {u->table.data, u->table.size, a->specs};

		offset = 0;
		while (!offset && next_spec(&specs, &attribute, &form)) {
			form = form == INDIRECT ? leb(&entry) : form;
			uint64_t value = pass_value(u, &entry, form);

			if (attribute == AT_NAME)
				return string_of(u, s, form, value);
			if (attribute != AT_ORIGIN && attribute != AT_SPECIFICATION)
				continue;
			if (form == REF_ADDR && value <= UINT32_MAX) {
				pointer[0] = 2;
				put_offset(pointer + 1, value);
				return (struct bytes){(const unsigned char *)pointer, POINTER_SIZE, 0};
			}
			if (form >= REF1 && form <= REF_UDATA)
				offset = value;
		}
	}
	return (struct bytes){0};
}

static bool add_name(struct output *out, struct bytes name, uint32_t offset)
{
	size_t length = name.size ? strnlen((const char *)name.data, Py_MIN(name.size, MAX_NAME)) : 0;
	char *record = extend(out, length + 10);

	if (!record)
		return false;
	*record++ = 0;
	if (length)
		memcpy(record, name.data, length);
	record[length] = 1;
	put_offset(record + length + 1, offset);
	return true;
}

static bool list_names(struct unit *u, const struct strings *s, uint32_t base, uint32_t closed_tag, struct output *out)
{
	Py_ssize_t depth = 0, closed_depth = 0;
	char pointer[POINTER_SIZE];

	while (u->entries.at < u->entries.size) {
		Py_ssize_t start = u->entries.at;
		uint64_t code = leb(&u->entries);

		if (!code) {
			depth--;
			closed_depth -= closed_depth > 0;
			continue;
		}
		const struct abbreviation *a = pass_entry(u, code);

		if (!a)
			return damaged();
		if (a->is_wanted && !closed_depth && !add_name(out, name_at(u, s, start, pointer), base + start))
			return false;
		if (a->may_leap && depth == 1) {
			struct bytes last = tail(u->entries, u->entries.at - 4);
			uint64_t sibling = fixed(&last, 4);

			if (sibling > (uint64_t)u->entries.at && sibling < (uint64_t)u->entries.size) {
				u->entries.at = sibling;
				continue;
			}
		}
		depth += a->has_children;
		closed_depth += a->has_children && (closed_depth || a->tag == closed_tag);
	}
	return true;
}

struct row {
	uint32_t offset, tag, parent, after;
};

static bool list_rows(struct unit *u, struct output *out)
{
	uint32_t open[MAX_DEPTH], depth = 0, count = 0;

	while (u->entries.at < u->entries.size || depth) {
		Py_ssize_t start = u->entries.at;
		uint64_t code = leb(&u->entries);

		if (!code) {
			if (depth)
				((struct row *)out->data)[open[--depth]].after = count;
			continue;
		}
		const struct abbreviation *a = pass_entry(u, code);

		if (!a || depth == MAX_DEPTH)
			return damaged();
		struct row *row = (struct row *)extend(out, sizeof(*row));

		if (!row)
			return false;
		*row = (struct row){start, a->tag, depth ? open[depth - 1] : count, count + 1};
		if (a->has_children)
			open[depth++] = count;
		count++;
	}
	return true;
}

static PyObject *finish(struct unit *u, struct output *out, bool is_complete)
{
	PyObject *result = is_complete ? PyBytes_FromStringAndSize(out->data, out->size) : NULL;

	PyMem_Free(u->codes);
	PyMem_Free(out->data);
	return result;
}

#define UNIT_FORMAT "(y#ny#nbbb)"
#define UNIT(u) \
	BYTES(u.entries), &u.entries.at, BYTES(u.table), &u.table.at, &u.address_size, &u.offset_size, &u.reference_size

static PyObject *dwarf_outline(PyObject *self, PyObject *args)
{
	struct unit u = {0};
	struct output out = {0};

	if (!PyArg_ParseTuple(args, UNIT_FORMAT, UNIT(u)))
		return NULL;
	return finish(&u, &out, read_table(&u) && list_rows(&u, &out));
}

static PyObject *dwarf_names(PyObject *self, PyObject *args)
{
	struct unit u = {0};
	struct strings s = {0};
	struct output out = {0};
	unsigned int base, closed_tag;

	if (!PyArg_ParseTuple(args, UNIT_FORMAT "(y#y#y#I)y#y#y#nI", UNIT(u), BYTES(u.tags),
			      BYTES(u.attributes), BYTES(u.barren_tags), &closed_tag, BYTES(s.own), BYTES(s.alternate),
			      BYTES(s.offsets), &s.offsets.at, &base))
		return NULL;
	if (s.offsets.at < 0)
		return finish(&u, &out, damaged());
	return finish(&u, &out, read_table(&u) && list_names(&u, &s, base, closed_tag, &out));
}

NATIVE_FUNCTIONS({"dwarf_outline", dwarf_outline, METH_VARARGS, "Find where each entry of a unit lies."},
		 {"dwarf_names", dwarf_names, METH_VARARGS, "List the names of some entries of a unit."});
