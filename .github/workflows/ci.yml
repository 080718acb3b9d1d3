name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The oldest supported Python. .ci/run gets the newer one from conda-forge.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Put micromamba on PATH
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # .ci/run makes several environments, and torch from PyPI brings the CUDA libraries with it.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
