PYTHON := .venv/bin/python

.PHONY: extension

extension:
	scripts/build-extension $(PYTHON)
