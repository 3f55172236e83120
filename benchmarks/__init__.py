"""bpfload beside its peers. `make bench` runs every row; harness.py says how to write one."""
