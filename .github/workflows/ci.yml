name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Keep the build of llama.cpp
        uses: actions/cache@v4
        with:
          path: ~/.cache/mhc-transformers
          key: llama-cpp-${{ runner.os }}-${{ hashFiles('Makefile') }}
      - run: .ci/run
