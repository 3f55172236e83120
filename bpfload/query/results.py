"""The range of a bucket."""

from bpfload.histogram import by_bit_length as bucket_range  # noqa: F401
