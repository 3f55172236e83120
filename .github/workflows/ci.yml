# Each job calls a make target, so that a failure can be had again on any machine.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.7
          echo "$(go env GOPATH)/bin" >>"$GITHUB_PATH"
      - run: make lint

  generated:
    runs-on: ubuntu-24.04
    # The shipped tracer.bpf.o is the product of this release's clang and libbpf headers.
    container: debian:12
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install --yes --no-install-recommends make
      - run: make check-generated

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # tests/packaging installs on the oldest and the newest. The last is the default.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.13
      - run: make setup
      - run: make quick
      # CI is emptied, as the outside test data of ../shared is not here, and its tests must skip.
      - run: make test CI=
