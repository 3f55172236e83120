"""Finds the places in compiled code that a function or a line of source means."""
