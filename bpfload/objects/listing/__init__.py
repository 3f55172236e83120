"""Between listings in LLVM's syntax and ELF objects."""
