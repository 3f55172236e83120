"""Uprobes: breakpoints in the traced processes only, in files that may change."""
