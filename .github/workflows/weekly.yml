# The sessions that are too slow for every push, or that follow other people's releases.
name: weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        session:
          - exhaustive(torch)
          - exhaustive(jax)
          - oldest
          - newest(torch)
          - newest(jax)
          - newest(flax)
          - pretrained
          - breadth
          - vision
          - deepspeed
          - libraries
          - onnx
          - compilers
          - demo
          - bench
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last one is `python`. The newest JAX needs the first.
          python-version: |
            3.13
            3.11
      - run: python bootstrap.py -s "${{ matrix.session }}"
