"""The only user of pyelftools: sections, symbols, build ids, DWARF and call frames."""
