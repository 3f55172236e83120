"""All that calls the running kernel: system calls, maps, links, buffers and the Session."""
