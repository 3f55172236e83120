"""Finds where a variable is at one place in compiled code."""
