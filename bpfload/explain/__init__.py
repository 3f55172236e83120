"""Shows a plan: as an annotated listing, and as a graph."""
