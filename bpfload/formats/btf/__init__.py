"""BTF: lazy types, a writer, CO-RE, and bytes as Python values."""
