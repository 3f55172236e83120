"""Python's own frames: what the walker in the kernel sends, and their place among native ones."""
