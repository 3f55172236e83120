"""`bpfload stubs`: a Python module with the types of an object's maps, variables and events."""
