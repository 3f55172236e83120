"""Readers of ring and perf buffers."""
