/*
 * Writes a row of text or JSON for each record, by the steps of a form. bpfload/lang/forms.py makes
 * the steps, and bpfload/lang/render.py says what each value must look like.
 */
#pragma once

#include "text.h"

/* Below this, a time that is divided as a double can differ from the exact one only in a tie. */
#define EXACT_NS 100000000000000ll

/* How a string is written. */
typedef enum { QUOTED, BARE, IN_JSON } Quoting;

/* form_values.c. Those that give a bool give false if they have raised an exception. */
bool put_float(Out *out, double value);
bool put_duration(Out *out, s64 ns);
bool put_seconds(Out *out, s64 ns);
bool put_string(Out *out, Bytes bytes, Quoting quoting);
