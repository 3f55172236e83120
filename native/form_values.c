/* Floats, times and strings, exactly as Python writes them. It decides the hard cases itself. */
#include "form.h"

#define FRACTION_BITS 52
#define CODE_POINTS 0x110000

typedef unsigned __int128 u128;

static bool put_as_python(Out *out, double value, char format, int precision, size_t width)
{
	int flags = format == 'r' ? Py_DTSF_ADD_DOT_0 : 0;
	char *text = PyOS_double_to_string(value, format, precision, flags, NULL);

	if (!text)
		return false;
	put_spaces(out, strlen(text) < width ? width - strlen(text) : 0);
	put(out, text, strlen(text));
	PyMem_Free(text);
	return true;
}

/*
 * As repr: the fewest digits that read back as this number, and of those the nearest. Between the
 * bounds below it has no exponent, and 128 bits hold its fraction exactly.
 */
bool put_float(Out *out, double value)
{
	double size = value < 0 ? -value : value;
	char digits[24];
	size_t count = 0;
	u64 bits;

	if (!(size >= 1e-4 && size < 1e15))
		return put_as_python(out, value, 'r', 0, 0);
	memcpy(&bits, &size, sizeof(bits));
	u64 fraction = bits & ((1ull << FRACTION_BITS) - 1);
	/* The unit is a quarter of the way to the next double, as the one before may be nearer. */
	int shift = 1023 + FRACTION_BITS + 2 - (bits >> FRACTION_BITS);
	u128 one = (u128)1 << shift, rest = (u128)(fraction | 1ull << FRACTION_BITS) << 2;
	u128 above = 2, below = fraction ? 2 : 1;
	u64 whole = rest >> shift;

	rest &= one - 1;
	do {
		rest *= 10, above *= 10, below *= 10;
		digits[count++] = '0' + (int)(rest >> shift);
		rest &= one - 1;
	} while (rest >= below && one - rest >= above);
	if (2 * rest == one)
		return put_as_python(out, value, 'r', 0, 0);
	/* A 9 is never raised, as the digits would have ended one place sooner. */
	digits[count - 1] += one - rest < above && (rest >= below || 2 * rest > one);
	if (value < 0)
		PUT(out, "-");
	put_unsigned(out, whole);
	PUT(out, ".");
	put(out, digits, count);
	return true;
}

/* Write value / scale with all of its decimals, where scale is a power of ten. */
static inline void put_fixed(Out *out, u64 value, u64 scale)
{
	put_unsigned(out, value / scale);
	size_t point = out->size;

	if (scale > 1)
		put_unsigned(out, scale + value % scale); /* its 1 keeps the zeros, and then makes way */
	if (out->size > point)
		out->data[point] = '.';
}

/* As f"{ns / 1e9:10.6f}". */
bool put_seconds(Out *out, s64 ns)
{
	if (ns < 0 || ns >= EXACT_NS * 10 || ns % 1000 == 500)
		return put_as_python(out, ns / 1e9, 'f', 6, 10);
	u64 microseconds = (ns + 500) / 1000;

	put(out, "  ", (microseconds < 10000000) + (microseconds < 100000000));
	put_fixed(out, microseconds, 1000000);
	return true;
}

/* As duration_text of bpfload/units.py, for 0 <= ns < EXACT_NS. */
bool put_duration(Out *out, s64 ns)
{
	static const char *const units[] = {"ns", "us", "ms", "s"};
	u64 last_digit = 1, unit = 1;
	int index = 0, decimals = 0;

	/* Three digits, but no fewer than whole seconds. 999.5 rounds to the even 1000. */
	while (last_digit < 1000000000 && 2 * (u64)ns >= 1999 * last_digit)
		last_digit *= 10;
	for (; unit < last_digit; unit *= 1000)
		index++;
	for (u64 size = last_digit; size < unit; size *= 10)
		decimals++;
	if (2 * (ns % last_digit) != last_digit)
		put_fixed(out, (ns + last_digit / 2) / last_digit, unit / last_digit);
	else if (!put_as_python(out, (double)ns / unit, 'f', decimals, 0))
		return false;
	if (decimals && !out->failed) {
		while (out->data[out->size - 1] == '0')
			out->size--;
		out->size -= out->data[out->size - 1] == '.';
	}
	put(out, units[index], strlen(units[index]));
	return true;
}

/* Python's answer, which changes with its version of Unicode; or -1. */
static int is_printable(u32 code)
{
	static u8 known[CODE_POINTS]; /* the answer plus one */

	if (!known[code]) {
		PyObject *character = PyUnicode_FromOrdinal(code);
		PyObject *answer = character ? PyObject_CallMethod(character, "isprintable", NULL) : NULL;

		known[code] = answer ? 1 + (answer == Py_True) : 0;
		Py_XDECREF(character);
		Py_XDECREF(answer);
	}
	return known[code] - 1;
}

static void put_escape(Out *out, char letter, u32 code, size_t size)
{
	u8 bytes[] = {code >> 24, code >> 16, code >> 8, code};

	put(out, (char[]){'\\', letter}, 2);
	put_hex_bytes(out, (Bytes){bytes + sizeof(bytes) - size, size});
}

static void put_utf8(Out *out, u32 code)
{
	int more = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
	u8 bytes[4] = {0xff80 >> more | code >> 6 * more};

	for (int at = 1; at <= more; at++)
		bytes[at] = 0x80 | (code >> 6 * (more - at) & 0x3f);
	put(out, bytes, more + 1);
}

static inline bool is_ordinary(u32 code)
{
	return code >= ' ' && code < 0x7f && code != '"' && code != '\\';
}

static bool put_character(Out *out, u32 code, Quoting quoting)
{
	char letter = code == '\n' ? 'n' : code == '\t' ? 't' : code == '\r' ? 'r' : 0;
	int printable = 0;

	if (quoting == IN_JSON && !letter)
		letter = code == '\b' ? 'b' : code == '\f' ? 'f' : 0;
	if (quoting != BARE && (code == '"' || code == '\\'))
		letter = code;
	if (letter) {
		put(out, (char[]){'\\', letter}, 2);
	} else if (code >= ' ' && code < 0x7f) {
		put(out, (char[]){code}, 1);
	} else if (quoting == IN_JSON) {
		if (code > 0xffff)
			put_escape(out, 'u', 0xd800 | (code - 0x10000) >> 10, 2);
		put_escape(out, 'u', code > 0xffff ? 0xdc00 | (code & 0x3ff) : code, 2);
	} else if (code < 0x80 || (code >= 0xdc80 && code < 0xdd00)) {
		put_escape(out, 'x', code, 1);
	} else if (!(printable = is_printable(code))) {
		put_escape(out, code > 0xffff ? 'U' : 'u', code, code > 0xffff ? 4 : 2);
	} else {
		put_utf8(out, code);
	}
	return printable >= 0;
}

/* Python decodes, as the locale and the rules for damaged UTF-8 are its business. */
static bool put_decoded(Out *out, Bytes bytes, Quoting quoting)
{
	const char *data = (const char *)bytes.data;
	PyObject *text = quoting == IN_JSON ? PyUnicode_DecodeUTF8(data, bytes.size, "backslashreplace")
					    : PyUnicode_DecodeFSDefaultAndSize(data, bytes.size);
	Py_UCS4 *codes = text ? PyUnicode_AsUCS4Copy(text) : NULL;
	Py_ssize_t count = codes ? PyUnicode_GetLength(text) : 0;
	bool is_sound = codes;

	for (Py_ssize_t at = 0; at < count && is_sound; at++)
		is_sound = put_character(out, codes[at], quoting);
	PyMem_Free(codes);
	Py_XDECREF(text);
	return is_sound;
}

/* The quotes around it are left to the caller. */
bool put_string(Out *out, Bytes bytes, Quoting quoting)
{
	while (bytes.size) {
		size_t run = 0;

		while (run < bytes.size && is_ordinary(bytes.data[run]))
			run++;
		put(out, bytes.data, run);
		if (run == bytes.size)
			break;
		if (bytes.data[run] >= 0x80)
			return put_decoded(out, slice(bytes, run, bytes.size), quoting);
		put_character(out, bytes.data[run], quoting);
		bytes = slice(bytes, run + 1, bytes.size);
	}
	return true;
}
