"""Programs, maps and processes that exist in the kernel."""
