# docs/internals/testing.md describes the targets. ARGS goes to pytest, the benchmarks or the fuzzer.
SHELL := /bin/bash
.SHELLFLAGS := -o pipefail -c
MAKEFLAGS += --no-print-directory

PYTHON ?= python3
BIN := .venv/bin
GUESTS := 6.1 6.12
# The longest come first, so that none is left to run alone at the end.
PARTS := 4 6 1 5 2 3
CHECKS := '$(BIN)/ruff check' '$(BIN)/ruff format --check' $(BIN)/mypy \
	'$(BIN)/mypy kernel-fixtures/guests' '$(BIN)/lint-imports --no-logo' scripts/lint-workflows
EXTENSION := bpfload/_native.abi3.so
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=CI,BPFLOAD_FIXTURES,DEBIAN_MIRROR env PATH="$$PATH")
# The default editable mode installs an import hook that doubles Python's start-up time.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check \
	--config-settings editable_mode=compat --editable

.PHONY: help demo quick test test-host test-arm64 test-slow fuzz lint generated check-generated \
	bench setup tools base extension clean

help:
	@echo "make demo | setup | quick | lint | test | test-arm64 | test-slow | fuzz | bench"
	@echo "     generated | check-generated | extension | clean"

demo: base
	@mkdir -p build
	$(CC) -O2 -g examples/demo/shop.c -o build/shop
	$(SUDO) $(BIN)/bpfload run examples/demo/sales.bpf.c -- build/shop

# With CI set, a test that lacks root would fail.
quick: .venv/has-dev $(EXTENSION)
	CI= $(BIN)/python -m pytest --quiet --quick --numprocesses=2 --dist=worksteal $(ARGS)

# Three jobs fill two cores, as tests often wait. The host's tests come in parts, which take over
# from the guests as those end. BESIDE names further targets to run among them.
test: tools
	@$(SUDO) true
	@$(MAKE) --jobs=2 $(GUESTS:%=fetch-%)
	@$(MAKE) --jobs=3 --keep-going $(GUESTS:%=guest-%) $(PARTS:%=host-%) $(BESIDE)

test-host:
	@$(SUDO) $(BIN)/python -u -m pytest $(ARGS) 2>&1 | sed -u 's/^/[host] /'

test-arm64: tools
	@scripts/install-packages scripts/packages-arm64.txt
	@$(MAKE) fetch-arm64 guest-arm64

test-slow:
	@$(MAKE) test ARGS="--slow -m slow $(ARGS)"

fuzz: tools
	@scripts/install-packages scripts/packages-fuzz.txt
	@$(PIP_INSTALL) '.[fuzz]'
	$(BIN)/python -m tests.fuzz $(ARGS)

fetch-%:
	@$(SUDO) kernel-fixtures/run --kernel $* --fetch >/dev/null

# Status 5 says that ARGS selected no test for this part, or this guest.
host-%:
	@$(SUDO) $(BIN)/python -u -m pytest --part $*/$(words $(PARTS)) $(ARGS) 2>&1 \
		| sed -u 's/^/[host $*] /' $(if $(ARGS),|| [ $$? = 5 ])

guest-%:
	@$(SUDO) kernel-fixtures/run --kernel $* --pytest $(ARGS) 2>&1 | sed -u 's/^/[$*] /' \
		$(if $(ARGS),|| [ $$? = 5 ])

# Each check runs, whether or not one before it failed.
lint: base .venv/has-dev
	@failed=0; for check in $(CHECKS); do echo "$$check"; $$check || failed=1; done; exit $$failed

generated check-generated: base
	@scripts/install-packages scripts/packages-generated.txt
	scripts/regenerate $(if $(filter check-%,$@),--check)

bench: tools
	$(SUDO) $(BIN)/python -m benchmarks $(ARGS)

# The tests' BPF programs include a guest kernel's vmlinux.h, which takes a large download.
setup: tools
	@PYTHONPATH=tests:kernel-fixtures $(BIN)/python -c 'from support import compilers; compilers.vmlinux_include()'

tools: base .venv/has-dev
	@scripts/install-packages scripts/packages.txt

base: .venv/has-bpfload $(EXTENSION)
	@scripts/install-packages scripts/packages-base.txt

.venv/has-bpfload: setup.cfg
	@scripts/install-packages scripts/packages-base.txt
	@echo "Installing bpfload and its dependencies in .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(PIP_INSTALL) .
	@touch $@

.venv/has-dev: .venv/has-bpfload
	@echo "Installing the test and lint tools in .venv"
	@$(PIP_INSTALL) '.[dev]'
	@touch $@

$(EXTENSION): $(wildcard native/*.[ch]) | .venv/has-bpfload
	@$(MAKE) extension

extension:
	@scripts/build-extension \
		"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" $(EXTENSION)

clean:
	rm -rf .venv build dist *.egg-info .*_cache .hypothesis $(EXTENSION)
