"""Native machine code, as capstone decodes it."""
