"""perf.data: its records, a reader and a writer. `bpfload.perfdata.reader` is the way in."""
