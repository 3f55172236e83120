"""BPF instructions. Jumps, calls and map references stay symbolic until `encoding`."""
