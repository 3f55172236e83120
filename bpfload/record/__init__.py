"""The profiler and its reports."""
