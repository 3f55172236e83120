"""Turns addresses into names, and copies of a stack into call chains."""
