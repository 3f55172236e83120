"""USDT marks: their notes, and the operands that say where their arguments are."""
