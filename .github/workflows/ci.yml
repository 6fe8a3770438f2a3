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
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      # .ci/run needs Debian: Ubuntu has Chromium only as a snap.
      image: python:3.15
      # Tests kill processes, which an init must reap, and make network namespaces.
      options: --init --privileged
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # With uv's cache on the checkout's mount, the environments share one copy of torch.
      - run: UV_CACHE_DIR="$RUNNER_TEMP/uv" bash .ci/run
