"""Static linking: several objects become one, as by `bpftool gen object`."""
