"""What a program's machine code says about where a uprobe may go, and where a call ends."""
