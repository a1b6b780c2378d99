name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - .github/workflows/wheels.yml
      - cibuildwheel.toml
      - pyproject.toml
      - meson.*
      - src/aedfast/_core/**
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: python -m pip install "cibuildwheel==4.4.*"
      - run: python -m cibuildwheel --config-file cibuildwheel.toml --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: python -m pip install build uv
      - run: python -m build --sdist
      - name: Run the demo with the oldest dependencies
        run: |
          uv pip compile --resolution lowest-direct pyproject.toml -o "$RUNNER_TEMP/oldest.txt"
          python -m pip install -r "$RUNNER_TEMP/oldest.txt" dist/*.tar.gz
          aedfast demo "$RUNNER_TEMP/demo"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
