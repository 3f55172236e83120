"""Shows a plan: as an annotated listing, as a graph, and beside what the kernel made of it."""
