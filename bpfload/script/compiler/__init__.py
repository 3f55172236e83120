"""Lowers the syntax trees of handlers to the IR, and makes an object of them."""
