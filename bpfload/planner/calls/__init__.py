"""Follows calls in user programs from entry to return, without changing their return addresses."""
