"""`bpfload calls`: the tree of calls below a function, with values and times."""
