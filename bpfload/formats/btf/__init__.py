"""BTF: types that are read on demand, their comparison, and a writer."""
