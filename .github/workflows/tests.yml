name: tests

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
  quick:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: macos-latest, python: "3.13" }
          - { os: windows-latest, python: "3.12" }
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install uv
      - name: Install truefit alone
        run: uv pip install --system --torch-backend cpu --constraint constraints.txt --editable .
      # The hosted Macs announce a GPU on which nothing can be allocated.
      - run: truefit doctor --device cpu
      - name: Install what the tests need
        run: uv pip install --system --torch-backend cpu --constraint constraints.txt --editable ".[dev,graph,hf,tensorboard]"
      - run: python -m pytest -q -rfE -n auto --dist loadfile -m "not slow"
