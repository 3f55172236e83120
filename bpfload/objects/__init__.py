"""What an object file says: its programs, maps and variables."""
