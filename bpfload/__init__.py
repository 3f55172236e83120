"""Load BPF objects and manage their probes."""
