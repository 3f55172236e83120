"""ELF files: sections, segments, symbols and build ids."""
