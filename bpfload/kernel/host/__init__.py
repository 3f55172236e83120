"""What the running kernel and machine offer."""
