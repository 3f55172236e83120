"""Finds what a function calls, for the trees of `bpfload calls`."""
