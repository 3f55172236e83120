/* Numbers and escaped strings for the formatters, several times faster than printf. */
#include "text.h"

static const char DIGITS[] = "0123456789abcdef";

bool out_grow(Out *out, size_t more)
{
	size_t capacity = 2 * out->capacity + more + 4096;
	char *data = PyMem_Realloc(out->data, capacity);

	if (!data) {
		out->failed = true;
		return false;
	}
	out->data = data;
	out->capacity = capacity;
	return true;
}

/* Fill backwards from `end`, and return the start. */
static inline char *digits_before(char *end, u64 value, unsigned base, int least)
{
	do {
		*--end = DIGITS[value % base];
		value /= base;
	} while (--least > 0 || value);
	return end;
}

static inline void put_digits(Out *out, u64 value, unsigned base, int least)
{
	char room[24], *end = room + sizeof(room), *start = digits_before(end, value, base, least);

	put(out, start, end - start);
}

static inline size_t decimal_length(u64 value)
{
	size_t length = 1;

	for (; value >= 10000; value /= 10000)
		length += 4;
	return length + (value >= 10) + (value >= 100) + (value >= 1000);
}

/* In place and two at a time: reading digits back from the stack would stall the CPU. */
static inline void fill_decimal(char *start, size_t length, u64 value)
{
#define TENS(t) t "0" t "1" t "2" t "3" t "4" t "5" t "6" t "7" t "8" t "9"
	static const char pairs[] = TENS("0") TENS("1") TENS("2") TENS("3") TENS("4") TENS("5")
		TENS("6") TENS("7") TENS("8") TENS("9");

	for (; length >= 2; length -= 2, value /= 100)
		memcpy(start + length - 2, pairs + 2 * (value % 100), 2);
	if (length)
		*start = '0' + value;
}

void put_unsigned(Out *out, u64 value)
{
	if (value < 10) {
		put(out, DIGITS + value, 1);
		return;
	}
	size_t length = decimal_length(value);

	if (has_room(out, length)) {
		out->size += length;
		fill_decimal(out->data + out->size - length, length, value);
	}
}

void put_signed(Out *out, s64 value)
{
	if (value < 0)
		PUT(out, "-");
	put_unsigned(out, value < 0 ? -(u64)value : (u64)value);
}

void put_hex(Out *out, u64 value)
{
	if (value)
		PUT(out, "0x");
	put_digits(out, value, 16, 1);
}

void put_octal(Out *out, u64 value)
{
	if (value)
		PUT(out, "0");
	put_digits(out, value, 8, 1);
}

void put_spaces(Out *out, size_t count)
{
	if (count && has_room(out, count)) {
		memset(out->data + out->size, ' ', count);
		out->size += count;
	}
}

/* `width` is at most 16. */
void put_thousandths(Out *out, u64 value, size_t width)
{
	size_t whole = decimal_length(value / 1000), length = whole + 4 < width ? width : whole + 4;

	if (!has_room(out, length + 16))
		return;
	char *start = out->data + out->size, *point = start + length - 4;

	out->size += length;
	memset(start, ' ', 16);
	fill_decimal(point - whole, whole, value / 1000);
	*point = '.';
	fill_decimal(point + 1, 3, value % 1000);
}

void put_hex_bytes(Out *out, Bytes bytes)
{
	for (size_t at = 0; at < bytes.size; at++)
		put_digits(out, bytes.data[at], 16, 2);
}

/* The length of the valid multibyte UTF-8 character that starts `bytes`, or 0. */
static size_t decode(Bytes bytes, u32 *code)
{
	static const u32 least[] = {0, 0, 0x80, 0x800, 0x10000};
	u8 lead = bytes.data[0];
	size_t length = lead >= 0xf8 ? 0 : lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : lead >= 0xc0 ? 2 : 0;

	if (!length || length > bytes.size)
		return 0;
	*code = lead & 0xff >> (length + 1);
	for (size_t at = 1; at < length; at++) {
		if ((bytes.data[at] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (bytes.data[at] & 0x3f);
	}
	bool surrogate = *code >= 0xd800 && *code < 0xe000;

	return *code < least[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

/* False for controls, and for whatever is invisible or changes the direction of text. */
static bool is_visible(u32 code)
{
	static const u32 hidden[][2] = {
		{0x80, 0xa0},	  {0xad, 0xad},	      {0x600, 0x605},	  {0x61c, 0x61c},
		{0x6dd, 0x6dd},	  {0x70f, 0x70f},     {0x890, 0x891},	  {0x8e2, 0x8e2},
		{0x1680, 0x1680}, {0x180e, 0x180e},   {0x2000, 0x200f},	  {0x2028, 0x202f},
		{0x205f, 0x206f}, {0x3000, 0x3000},   {0xe000, 0xf8ff},	  {0xfeff, 0xfeff},
		{0xfff0, 0xffff}, {0x110bd, 0x110cd}, {0x13430, 0x1343f}, {0x1bca0, 0x1bca3},
		{0x1d173, 0x1d17a}, {0x32400, 0x10ffff},
	};

	for (size_t row = 0; row < sizeof(hidden) / sizeof(*hidden); row++)
		if (code >= hidden[row][0] && code <= hidden[row][1])
			return false;
	return true;
}

/* Copy the bytes that need no escape in text or JSON, and the escapes that both share. */
static Bytes put_ordinary(Out *out, Bytes bytes)
{
	while (bytes.size) {
		size_t run = 0;
		u8 c;

		while (run < bytes.size && (c = bytes.data[run]) >= ' ' && c < 0x7f && c != '"' &&
		       c != '\\')
			run++;
		put(out, bytes.data, run);
		bytes = slice(bytes, run, bytes.size);
		if (!bytes.size)
			break;
		c = bytes.data[0];
		char letter = c == '\n' ? 'n' : c == '\t' ? 't' : c == '\r' ? 'r' : 0;

		if (!letter && c != '"' && c != '\\')
			break;
		put(out, (char[]){'\\', letter ? letter : c}, 2);
		bytes = slice(bytes, 1, bytes.size);
	}
	return bytes;
}

void put_escaped(Out *out, Bytes bytes, bool utf8)
{
	while ((bytes = put_ordinary(out, bytes)).size) {
		u32 code;
		size_t length = utf8 ? decode(bytes, &code) : 0;

		if (length && is_visible(code)) {
			put(out, bytes.data, length);
		} else {
			length = 1;
			put(out, (char[]){'\\', 'x', DIGITS[*bytes.data >> 4], DIGITS[*bytes.data & 15]},
			    4);
		}
		bytes = slice(bytes, length, bytes.size);
	}
}

static void put_code_unit(Out *out, u32 unit)
{
	PUT(out, "\\u");
	put_digits(out, unit, 16, 4);
}

/* A byte that is not UTF-8 becomes a lone surrogate, as with Python's surrogateescape. */
void put_json_string(Out *out, Bytes bytes)
{
	PUT(out, "\"");
	while ((bytes = put_ordinary(out, bytes)).size) {
		u32 code;
		size_t length = decode(bytes, &code);

		if (!length) {
			length = 1;
			code = *bytes.data < 0x80 ? *bytes.data : 0xdc00 | *bytes.data;
		}
		if (code >= 0x10000) {
			put_code_unit(out, 0xd800 | (code - 0x10000) >> 10);
			code = 0xdc00 | (code & 0x3ff);
		}
		put_code_unit(out, code);
		bytes = slice(bytes, length, bytes.size);
	}
	PUT(out, "\"");
}
