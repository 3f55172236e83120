"""Puts the kernel's refusals in the user's terms."""
