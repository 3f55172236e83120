"""Readers of file formats and of the kernel's tables: from bytes to facts."""
