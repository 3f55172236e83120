"""DWARF debug info and call frame information."""
