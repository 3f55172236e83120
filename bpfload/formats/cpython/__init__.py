"""CPython as seen from outside: which one a file is, and how its objects lie in memory."""
