"""An interpreter for BPF programs. It needs no kernel, and so no privilege."""
