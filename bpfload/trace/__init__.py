"""The system call tracer."""
