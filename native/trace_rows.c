/* What all rows start with, and the rows that are no call: signals, exits and losses. */
#include "trace.h"

static Bytes comm_of(const Thread *thread)
{
	return until_nul((Bytes){(const u8 *)thread->comm, COMM_SIZE});
}

static void write_label(Writer *writer, Thread *thread)
{
	Out *out = writer->out;
	size_t start = out->size;

	if (thread->label_size) {
		put(out, thread->label, thread->label_size);
		return;
	}
	put_escaped(out, slice(comm_of(thread), 0, 14), writer->utf8);
	PUT(out, "/");
	put_unsigned(out, thread->tid);
	PUT(out, " ");
	if (!out->failed && out->size - start <= LABEL_MAX)
		memcpy(thread->label, out->data + start, thread->label_size = out->size - start);
}

void write_line_head(Writer *writer, u64 origin, Thread *thread, u64 time, u64 duration)
{
	Out *out = writer->out;

	paint(writer, DIM);
	put_thousandths(out, time > origin ? (time - origin + 500) / 1000 : 0, 10);
	if (duration == NO_DURATION) {
		PUT(out, " (         ): ");
	} else {
		PUT(out, " (");
		put_thousandths(out, (duration + 500) / 1000, 6);
		PUT(out, " ms): ");
	}
	paint(writer, PLAIN);
	write_label(writer, thread);
}

void write_row_head(Writer *writer, const Thread *thread, u64 time)
{
	PUT_MEMBER(writer, "pid", thread->pid);
	PUT_MEMBER(writer, "tid", thread->tid);
	KEY(writer, "comm");
	put_json_string(writer->out, comm_of(thread));
	PUT_MEMBER(writer, "time_ns", time);
}

/* Open an event in Chrome's trace format, up to the first character of its name. */
Writer begin_event(Printer *printer, const char *phase, const Thread *thread, u64 time)
{
	Writer writer = writer_for(printer, &printer->timeline, STYLE_JSON);

	PUT(writer.out, ",\n{\"ph\": \"");
	put(writer.out, phase, 1);
	PUT(writer.out, "\"");
	PUT_MEMBER(&writer, "pid", thread->pid);
	PUT_MEMBER(&writer, "tid", thread->tid);
	KEY(&writer, "ts");
	put_thousandths(writer.out, time, 0);
	PUT(writer.out, ", \"name\": \"");
	return writer;
}

void print_signal(Printer *printer, Thread *thread, const struct signal_record *record)
{
	enum { FAULTS = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 11, CHILD = 17 };
	enum { BY_USER = 0, BY_QUEUE = -1, BY_TKILL = -6, BY_KERNEL = 0x80 };
	Writer writer = writer_for(printer, &printer->rows, printer->style);
	u32 number = record->header.number;
	s32 code = record->code;
	bool specific = code > 0 && code < BY_KERNEL;
	bool has_address = specific && number < 32 && FAULTS >> number & 1;
	bool has_sender = code == BY_USER || code == BY_QUEUE || code == BY_TKILL ||
			  (specific && number == CHILD);

	if (printer->style == STYLE_TEXT) {
		write_line_head(&writer, printer->origin, thread, record->header.time, NO_DURATION);
		paint(&writer, YELLOW);
		PUT(writer.out, "--- ");
		write_signal_name(&writer, number);
		if (has_address) {
			PUT(writer.out, " at ");
			put_hex(writer.out, record->details[0]);
		} else if (has_sender) {
			PUT(writer.out, " from ");
			put_unsigned(writer.out, (u32)record->details[0]);
		}
		PUT(writer.out, " ---");
		paint(&writer, PLAIN);
		PUT(writer.out, "\n");
	} else if (printer->style) {
		PUT(writer.out, "{\"kind\": \"signal\", \"name\": \"");
		write_signal_name(&writer, number);
		PUT(writer.out, "\"");
		write_row_head(&writer, thread, record->header.time);
		KEY(&writer, "code");
		put_signed(writer.out, code);
		if (has_address)
			PUT_MEMBER(&writer, "address", record->details[0]);
		else if (has_sender)
			PUT_MEMBER(&writer, "sender", (u32)record->details[0]);
		PUT(writer.out, "}\n");
	}
	if (printer->with_timeline) {
		Writer event = begin_event(printer, "i", thread, record->header.time);

		write_signal_name(&event, number);
		PUT(event.out, "\", \"cat\": \"signal\", \"s\": \"t\"}");
	}
}

void print_gone(Printer *printer, Thread *thread, const struct header *record)
{
	Writer writer = writer_for(printer, &printer->rows, printer->style);
	u32 status = record->number;

	if (printer->style == STYLE_TEXT) {
		write_line_head(&writer, printer->origin, thread, record->time, NO_DURATION);
		paint(&writer, YELLOW);
		PUT(writer.out, "+++ ");
		write_value(&writer, &(Node){NODE_WAIT_STATUS, .size = sizeof(status)},
			    (Bytes){(u8 *)&status, sizeof(status)});
		PUT(writer.out, " +++");
		paint(&writer, PLAIN);
		PUT(writer.out, "\n");
	} else if (printer->style) {
		PUT(writer.out, "{\"kind\": \"exit\"");
		write_row_head(&writer, thread, record->time);
		if (status & 0x7f) {
			PUT(writer.out, ", \"status\": null, \"signal\": \"");
			write_signal_name(&writer, status & 0x7f);
			PUT(writer.out, "\"}\n");
		} else {
			PUT_MEMBER(&writer, "status", status >> 8 & 0xff);
			PUT(writer.out, ", \"signal\": null}\n");
		}
	}
}

static void name_track(Printer *printer, const Thread *thread, const char *track)
{
	Writer event = begin_event(printer, "M", thread, 0);

	put(event.out, track, strlen(track));
	PUT(event.out, "\", \"args\": {\"name\": ");
	put_json_string(event.out, comm_of(thread));
	PUT(event.out, "}}");
}

void print_thread(Printer *printer, const Thread *thread)
{
	if (!printer->with_timeline)
		return;
	name_track(printer, thread, "thread_name");
	if (thread->pid == thread->tid)
		name_track(printer, thread, "process_name");
}

void print_lost(Printer *printer, u32 count, u64 time)
{
	Writer writer = writer_for(printer, &printer->rows, printer->style);

	if (printer->style == STYLE_TEXT) {
		paint(&writer, RED);
		PUT(writer.out, "LOST ");
		put_unsigned(writer.out, count);
		PUT(writer.out, " events!");
		paint(&writer, PLAIN);
		PUT(writer.out, "\n");
	} else if (printer->style) {
		PUT(writer.out, "{\"kind\": \"lost\", \"count\": ");
		put_unsigned(writer.out, count);
		PUT(writer.out, "}\n");
	}
	if (printer->with_timeline) {
		Writer event = begin_event(printer, "i", &(Thread){0}, time);

		PUT(event.out, "LOST ");
		put_unsigned(event.out, count);
		PUT(event.out, " events\", \"s\": \"g\"}");
	}
}
