"""The one language: syntax, types, the IR, code generation, decoding and rendering."""
