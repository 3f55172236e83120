"""USDT probes: their sites, arguments and semaphores."""
