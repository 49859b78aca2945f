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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # .ci/run is written for Debian. The runner's own Ubuntu has other MPIs, a Chromium that is a
    # snap, and a user who may not make the namespaces that the tests use as hosts.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=2g
    steps:
      - uses: actions/checkout@v4
      - name: Let git use a checkout that belongs to the runner's user
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
