"""What rustc does in its own way: how it returns results, and its async functions."""
