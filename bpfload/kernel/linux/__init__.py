"""System calls, and the descriptors that they give."""
